"""LiteRT, with and without XNNPACK, and what it shares with the runtimes that borrowed its kernels."""

from __future__ import annotations

import math
from typing import ClassVar

from qtool.errors import UsageError
from qtool.model import Operator
from qtool.model.dtypes import BITS
from qtool.operators import COMPARISONS, ScaleRule
from qtool.targets.target import Bounds, Target
from qtool.targets.weight_forms import FormTable


class TFLiteKernels(Target):
    def scale_rule(self, op: Operator, dtype: str) -> ScaleRule:
        # int16 comparisons ignore the scales, and equal values on two different grids are no longer equal.
        if op.kind in (COMPARISONS if dtype == "int16" else ("EQUAL", "NOT_EQUAL")):
            return "same"
        return "same" if op.kind == "NEG" else super().scale_rule(op, dtype)  # it negates the codes

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return (op.kind in COMPARISONS and dtype != "int16") or (op.kind == "CONCATENATION" and dtype == "uint8")

    def value_fault(self, op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
        if op.kind == "DIV":
            return _division_fault(op, dtype, bounds)
        if op.kind in COMPARISONS and dtype != "int16" and bounds:
            # The kernel rounds both sides to multiples of 1/256, with a multiplier that must stay under 1.
            widest = max(_step(*bounds(tensor), dtype) for tensor in op.operands)
            if not 1 / 1024 <= widest < 1:
                return f"{dtype} {op.kind} is wrong for a range under 0.25 or from 255 up"
        return None


def _division_fault(op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
    numerator, divisor = op.operands
    if divisor.is_constant and divisor.size == 1 and divisor.real().item() > 0:
        return None
    if bounds is None or bounds(numerator)[0] < 0:
        return f"{dtype} DIV saturates on a numerator that is one step below zero"
    low, high = bounds(divisor)
    # A finished model does not tell whether its divisor reaches zero, because every quantized range contains zero.
    if divisor.quantization:
        return None
    if max(low, -high) < _step(low, high, dtype):
        return f"{dtype} DIV fails on a divisor that rounds to zero"
    smallest = max(bounds(numerator)[0], _step(*bounds(numerator), dtype))
    if smallest < max(high, -low) * _step(*bounds(op.outputs[0]), dtype) / 4:  # its final shift would pass 31 bits
        return f"{dtype} DIV saturates on a quotient under a quarter of a step"
    return None


def _step(low: float, high: float, dtype: str) -> float:
    span = 2 * max(-low, high) if dtype == "int16" else max(high, 0) - min(low, 0)
    return span / ((1 << BITS[dtype]) - 1)


class LiteRT(TFLiteKernels):
    name = column = "litert"
    title = "LiteRT"
    mode_without_data = "dynamic"
    wider_types: tuple[str, ...] = ("float32",)  # XNNPACK takes no int16, so float is the faster of the two
    modes = ("int8", "int16", "uint8", "dynamic", "weight-only", "float16")
    int4_modes = ("int8", "int16", "dynamic", "weight-only")
    block_modes = ("dynamic",)
    weight_forms: ClassVar[FormTable] = {
        "int8": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c 8t 4c 4t",
            "FULLY_CONNECTED": "8c 8t 4c 4t 2c 2t",
            "TRANSPOSE_CONV": "8c 8t",
            "*": "8t",
        },
        "int16": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c 8t",
            "FULLY_CONNECTED": "8c 8t 4c 4t 2c 2t 16c 16t",
            "TRANSPOSE_CONV": "8c 8t",
            "BATCH_MATMUL": "8t 16t",
            "*": "16t",
        },
        "uint8": {"*": "u8t"},
        "dynamic": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c",
            "FULLY_CONNECTED": "8c 8t u8t 4c 4t 4b 2c 2t",
            "TRANSPOSE_CONV": "8c 8t",
            "BATCH_MATMUL": "8c 8t",
            "EMBEDDING_LOOKUP": "8c 8t u8t 4c 4t 4b 2c 2t 2b",
            "*": "8t u8t",
        },
        "weight-only": {"*": "8c 8t u8c u8t 4c 4t 2c 2t 16t float16t"},
    }
    conversions: ClassVar = {
        "float32": ("int8", "uint8", "int16"),
        "float16": ("float32",),
        "int8": ("float32", "int8", "uint8", "int16"),
        "uint8": ("float32", "int8", "uint8", "int16"),
        "int16": ("float32", "int8", "int16", "int32"),
        "int32": ("int8", "int16"),
    }

    def validate(
        self, mode: str, weights: str, block_size: int, granularity: str, input_type: str, output_type: str
    ) -> None:
        super().validate(mode, weights, block_size, granularity, input_type, output_type)
        if mode == "uint8" and granularity == "per-channel":
            raise UsageError("LiteRT runs uint8 weights only per tensor. Use --mode int8 or --granularity per-tensor.")

    def accepted_forms(self, op: Operator, precision: str) -> list[str]:
        forms = super().accepted_forms(op, precision)
        if op.kind == "EMBEDDING_LOOKUP" and precision == "dynamic" and math.prod(op.operand(1).shape[-1:]) % 2:
            return [code for code in forms if "8" in code]  # the kernel takes each row to start on a whole byte
        return forms

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return (op.kind == "TANH" and dtype != "int16") or super().tolerates(op, dtype)
