"""Samsung's ONE compiler, and its runtimes onert and onert-micro."""

from __future__ import annotations

from qtool.model import Operator
from qtool.targets.litert import LiteRT
from qtool.targets.target import WeightForm


class One(LiteRT):
    name = column = scheme = "one"
    title = "ONE"
    format = "circle"
    mode_with_data = "uint8"
    mode_without_data = "weight-only"
    modes = ("uint8", "int16", "weight-only", "float16")
    int4_modes = ("weight-only",)
    block_modes = ()
    granularity = "per-tensor"
    conversions = {
        "float32": ("uint8", "int16"),
        "uint8": ("float32", "uint8", "int16"),
        "int16": ("float32", "uint8", "int16"),
    }

    def weight_type(self, precision: str) -> str:
        return "int16" if precision == "int16" else super().weight_type(precision)

    def weight_fault(self, op: Operator, precision: str, form: WeightForm) -> str | None:
        if op.kind in ("GATHER", "BATCH_MATMUL") and precision != "weight-only":
            return "per channel" if form.per_channel else None
        return "per tensor" if precision == "int16" and not form.per_channel else None

    def fixed_output(self, op: Operator, dtype: str) -> tuple[float, int] | None:
        if op.kind == "SOFTMAX" and dtype != "int8":
            return (1 / 255 if dtype == "uint8" else 1 / 32767), 0
        return super().fixed_output(op, dtype)


class Onert(One):
    name = column = title = "onert"
    modes = ("uint8", "weight-only")
    int4_modes = ()
    wider_types = ("float32",)
    conversions = {"float32": ("uint8",), "uint8": ("float32", "int8"), "int8": ("float32", "uint8")}

    def weight_fault(self, op: Operator, precision: str, form: WeightForm) -> str | None:
        return "per channel" if form.per_channel else None


class OnertMicro(LiteRT):
    name = title = "onert-micro"
    column = "onert_micro"
    format = "circle"
    mode_without_data = None
    modes = ("int8",)
    int4_modes = block_modes = ()
    integer_io = True
    wider_types = ("float32",)

    def weight_fault(self, op: Operator, precision: str, form: WeightForm) -> str | None:
        if form.per_channel and op.kind == "FULLY_CONNECTED":
            return "per channel"
        return super().weight_fault(op, precision, form)
