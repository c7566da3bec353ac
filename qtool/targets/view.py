"""One operator of a finished model on one target: what the rules look at."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from qtool.model import Operator, Quantization, Tensor
from qtool.operators import RECORDS
from qtool.targets.capabilities import Capabilities
from qtool.targets.finding import Finding, Severity
from qtool.targets.modes import STATIC


class Operands:
    """An operator's tensors by their roles, and the precision that they show."""

    def __init__(self, op: Operator) -> None:
        self.record = record = RECORDS.get(op.kind)
        self.weights: list[Tensor] = []
        self.inputs: list[Tensor] = []  # the data operands that are not weights
        self.outputs: list[Tensor] = []  # those that hold values, rather than indices or truth
        self.bias = op.input(record.weights.bias) if record and record.weights else None
        if record:
            self.weights = [t for t in map(op.input, record.weight_positions) if t and t.is_constant]
            self.inputs = [t for t in map(op.operand, record.data_inputs(op)) if t not in self.weights]
            self.outputs = [] if record.scale_rule == "none" else op.outputs[: 1 if op.kind == "TOPK_V2" else None]
        self.activations = [*self.inputs, *self.outputs]
        self.precision = self._precision()

    def _precision(self) -> str:
        """Operators on plain integers count as float32, which asks only that the target has their kind."""
        for tensor in self.activations:
            if tensor.quantization and tensor.dtype in STATIC:
                return tensor.dtype
        return "dynamic" if any("int" in t.dtype and t.quantization for t in self.weights) else "float32"


class OperatorView(Operands):
    def __init__(self, op: Operator, target: Capabilities) -> None:
        super().__init__(op)
        self.op, self.target = op, target

    def finding(
        self, severity: Severity, rule: str, message: str, remedy: str, tensor: Tensor | None = None, read: bool = False
    ) -> Finding:
        """About `tensor`, or else the operator's first output. `read` marks a rule that was not seen at work."""
        name = tensor.name if tensor else self.op.name
        return Finding(severity, name, rule, sentence(message), remedy, "read" if read else self.target.evidence)

    @property
    def requantize(self) -> str:
        """The remedy for most faults."""
        return f"Quantize the float model with `qtool quantize --target {self.target.name}`."


Rule = Callable[[OperatorView], Iterator[Finding]]


def sentence(phrase: str) -> str:
    keeps_case = phrase.startswith(("onert", "int", "uint", "qtool"))
    return f"{phrase if keeps_case else phrase[0].upper() + phrase[1:]}."


def params(tensor: Tensor) -> Quantization:
    assert tensor.quantization is not None
    return tensor.quantization


def scale(tensor: Tensor) -> float:
    return float(params(tensor).scale.item(0))


def zero_point(tensor: Tensor) -> int:
    return int(params(tensor).zero_point.item(0))


def same_parameters(first: Tensor, second: Tensor) -> bool:
    if first.dtype != second.dtype or not (first.quantization and second.quantization):
        return first.dtype == second.dtype
    return abs(scale(first) - scale(second)) <= 1e-6 * scale(first) and zero_point(first) == zero_point(second)
