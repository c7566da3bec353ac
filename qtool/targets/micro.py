"""TFLite Micro, and Arm's Ethos-U behind the Vela compiler."""

from __future__ import annotations

from qtool.model import Operator
from qtool.operators import ScaleRule
from qtool.targets.litert import LiteRT
from qtool.targets.target import WeightForm


class TFLiteMicro(LiteRT):
    name = "tflite-micro"
    title = "TFLite Micro"
    column = "micro"
    mode_without_data = None
    modes = ("int8", "int16")
    int4_modes = ("int8",)
    block_modes = ()
    integer_io = True

    def weight_fault(self, op: Operator, precision: str, form: WeightForm) -> str | None:
        if form.per_channel and (
            precision in ("weight-only", "dynamic") or (form.dtype == "int4" and op.kind == "FULLY_CONNECTED")
        ):
            return "per channel"
        return super().weight_fault(op, precision, form)

    def scale_rule(self, op: Operator, dtype: str) -> ScaleRule:
        return "same" if op.kind == "RELU6" and dtype == "int8" else super().scale_rule(op, dtype)


class EthosU(TFLiteMicro):
    name = "ethos-u"
    title = "Ethos-U"
    column = "vela"
    int4_modes = ()
    wider_types = ("int16",)
