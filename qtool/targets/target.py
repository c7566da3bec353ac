"""What every target can be asked. The planner and `qtool check` rely on the same answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from qtool.errors import UsageError
from qtool.model import Operator
from qtool.operators import RECORDS, ScaleRule

STATIC = ("int8", "int16", "uint8")
_TOKENS = {"float32": "f", "dynamic": "d", "int8": "8", "int16": "16", "uint8": "u8"}


class WeightForm(NamedTuple):
    dtype: str
    per_channel: bool
    symmetric: bool
    block_size: int = 0


class Target(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    column: ClassVar[str]  # its field of `Kernels`
    format = "tflite"
    scheme = "tflite"
    mode_with_data = "int8"
    mode_without_data: str | None = None
    modes: tuple[str, ...]
    int4_modes: tuple[str, ...] = ()
    block_modes: tuple[str, ...] = ()
    granularity = "per-channel"
    integer_io = False
    wider_types: tuple[str, ...] = ("int16", "float32")
    conversions: ClassVar[Mapping[str, tuple[str, ...]]]  # what QUANTIZE or DEQUANTIZE makes of each type
    other_kinds: frozenset[str] | None = None  # the kinds without a record that it runs; None for all

    def validate(
        self, mode: str, weights: str, block_size: int, granularity: str, input_type: str, output_type: str
    ) -> None:
        """Refuses flags whose result this target would not run, or would compute wrongly."""
        if mode not in self.modes:
            raise UsageError(f"{self.title} cannot run --mode {mode} correctly. Use {_either(self.modes)}.")
        if weights == "int4" and mode not in self.int4_modes:
            remedy = f"Use --mode {_either(self.int4_modes)}" if self.int4_modes else "Leave out --weights"
            raise UsageError(f"{self.title} cannot run --weights int4 in --mode {mode}. {remedy}.")
        if block_size:
            self._validate_blocks(mode, weights, block_size)
        if mode in STATIC:
            self._validate_port("--input-type", input_type, mode, (input_type, mode))
            self._validate_port("--output-type", output_type, mode, (mode, output_type))

    def _validate_blocks(self, mode: str, weights: str, block_size: int) -> None:
        if weights != "int4":
            raise UsageError("Only int4 weights are computed correctly in blocks. Add --weights int4.")
        if mode not in self.block_modes:
            remedy = f"Use --mode {_either(self.block_modes)}" if self.block_modes else "Leave out --block-size"
            raise UsageError(f"{self.title} cannot run --block-size in --mode {mode}. {remedy}.")
        if block_size < 0 or block_size % 32:
            raise UsageError(f"{self.title} needs a --block-size that is a multiple of 32, not {block_size}.")

    def _validate_port(self, flag: str, dtype: str, mode: str, conversion: tuple[str, str]) -> None:
        if dtype and dtype != mode and not self.can_convert(*conversion):
            raise UsageError(f"{self.title} cannot convert {' to '.join(conversion)} correctly. Use {flag} {mode}.")

    def refusal(self, op: Operator, precision: str) -> str | None:
        """Why an operator of the float graph cannot be given this precision; None if it can."""
        if reason := self.kernel_fault(op, precision) or self.operand_fault(op, precision):
            return reason
        if precision in STATIC and RECORDS[op.kind].matrices and op.kind != "UNIDIRECTIONAL_SEQUENCE_LSTM":
            return f"qtool has no full-integer form of {op.kind}"
        return None

    def kernel_fault(self, op: Operator, precision: str) -> str | None:
        """Why no operator of this kind runs correctly at this precision."""
        token, words = _TOKENS[precision], "dynamic range" if precision == "dynamic" else precision
        if op.kind in RECORDS:
            tokens = getattr(RECORDS[op.kind].kernels, self.column).split()
        else:
            tokens = ["f"] if self.other_kinds is None or op.label in self.other_kinds else []
        if token in tokens:
            return None
        if f"{token}!" in tokens:
            return f"{self.title} computes {op.label} wrongly in {words}"
        return f"{self.title} has no {words} kernel for {op.label}"

    def operand_fault(self, op: Operator, precision: str) -> str | None:
        """Why this operator's shapes, constants or options rule out a kernel that exists."""
        return None

    def weight_form(
        self, op: Operator, precision: str, weights: str, granularity: str, block_size: int
    ) -> WeightForm | None:
        """The form closest to the one asked for that runs correctly; None to leave the weights float."""
        if precision == "dynamic" and op.kind != "GATHER" and self.kernel_fault(op, precision):
            return None
        forms = self._forms(op, precision, weights, granularity == "per-channel", block_size)
        return next((form for form in forms if not self.weight_fault(op, precision, form)), None)

    def _forms(
        self, op: Operator, precision: str, weights: str, per_channel: bool, block_size: int
    ) -> Iterator[WeightForm]:
        record = RECORDS.get(op.kind)
        if block_size and record and record.weights and op.operand(record.weights.position).shape[-1] % block_size == 0:
            yield WeightForm(weights, False, True, block_size)
        usual = self.weight_type(precision)
        for dtype in ("int4", usual) if weights == "int4" else (usual,):
            for choice in (per_channel, not per_channel):
                yield WeightForm(dtype, choice, dtype != "uint8")

    def weight_type(self, precision: str) -> str:
        return "uint8" if precision == "uint8" else "int8"

    @abstractmethod
    def weight_fault(self, op: Operator, precision: str, form: WeightForm) -> str | None:
        """Why weights of this form go wrong. At precision "weight-only" a DEQUANTIZE reads them."""

    def scale_rule(self, op: Operator, dtype: str) -> ScaleRule:
        rule = RECORDS[op.kind].scale_rule
        return "free" if rule == "fixed" and self.fixed_output(op, dtype) is None else rule

    def fixed_output(self, op: Operator, dtype: str) -> tuple[float, int] | None:
        fixed = RECORDS[op.kind].fixed if op.kind in RECORDS else None
        if fixed is None:
            return None
        if dtype == "int16":
            return None if op.kind == "LOG_SOFTMAX" else (1 / 32768, 0)  # the others lie within [-1, 1]
        return fixed[0], fixed[1] + (128 if dtype == "uint8" else 0)

    def can_convert(self, source_dtype: str, dtype: str) -> bool:
        return dtype in self.conversions.get(source_dtype, ())


def _either(choices: tuple[str, ...]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
