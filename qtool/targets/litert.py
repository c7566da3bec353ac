"""LiteRT, with and without XNNPACK."""

from __future__ import annotations

from qtool.model import Operator
from qtool.operators import RECORDS
from qtool.targets.target import Target, WeightForm

_INT4 = {
    "int8": ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"),
    "int16": ("FULLY_CONNECTED",),
    "dynamic": ("CONV_2D", "FULLY_CONNECTED", "EMBEDDING_LOOKUP"),
}


class LiteRT(Target):
    name = column = "litert"
    title = "LiteRT"
    mode_without_data = "dynamic"
    modes = ("int8", "int16", "uint8", "dynamic", "weight-only", "float16")
    int4_modes = ("int8", "int16", "dynamic", "weight-only")
    block_modes = ("dynamic", "weight-only")
    conversions = {
        "float32": ("int8", "uint8", "int16"),
        "int8": ("float32", "int8", "uint8", "int16"),
        "uint8": ("float32", "int8", "uint8", "int16"),
        "int16": ("float32", "int8", "int16"),
    }

    def weight_fault(self, op: Operator, precision: str, form: WeightForm) -> str | None:
        if form.block_size and not (precision == "dynamic" and op.kind in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP")):
            return "blocks"
        if precision == "weight-only":
            return None
        if form.dtype == "int4" and op.kind not in _INT4.get(precision, ()):
            return "int4"
        if form.per_channel and (precision == "uint8" or op.kind == "GATHER" or RECORDS[op.kind].matrices):
            return "per channel"
        if form.per_channel and precision != "dynamic" and op.kind in ("BATCH_MATMUL", "EMBEDDING_LOOKUP"):
            return "per channel"
        if not form.per_channel and precision == "dynamic" and op.kind == "DEPTHWISE_CONV_2D":
            return "per tensor"
        return None
