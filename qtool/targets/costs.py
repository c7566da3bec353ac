"""What a target can say about speed. It is a stated model, never a clock, so the same inputs give the same bytes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from qtool.model import Graph, Operator, Tensor
from qtool.operators import record_of
from qtool.targets.cpus import GENERIC
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms.editing import has_open_length

# A smaller gain is not worth an operator that an NPU would refuse: 3% is within the noise of timing a phone, and
# no application notices 10 microseconds.
_MIN_SHARE, _MIN_NANOSECONDS = 0.03, 10_000.0
# Calling a small operator in a loop takes longer than its arithmetic. This is a rough figure, from one Keras LSTM.
_CALL_NANOSECONDS = 80.0


class Kernel(NamedTuple):
    """An operator at a precision. It may belong to the float graph, or to a quantized one."""

    op: Operator
    precision: str  # "float32", "dynamic", "weight-only", or the type of quantized activations
    weights: WeightScheme | None = None
    # What finishing the graph will yet make of a planned one.
    is_split: bool = False  # a large filter becomes a sum of small ones
    is_rescaled: bool = False  # a MUL follows, with the scales that an old runtime would not read


@dataclass(frozen=True)
class Costs(ABC):
    delegate: ClassVar[str]  # the name of what runs the fast kernels
    cpu: str = GENERIC
    arithmetic: str = "float32"  # of the delegate's float kernels

    @abstractmethod
    def is_delegated(self, kernel: Kernel) -> bool: ...

    @abstractmethod
    def nanoseconds(self, kernel: Kernel) -> float:
        """Only ratios mean anything on another machine."""

    @abstractmethod
    def conversion(self, tensor: Tensor, dtype: str) -> float:
        """The nanoseconds between float32 and this type, either way."""

    @abstractmethod
    def ends_float16(self, kernel: Kernel) -> bool:
        """Whether the arithmetic is float16, and yet its result is float32, as all the floats computed from it are."""

    def total(self, graph: Graph) -> float:
        plain, total = replace(self, arithmetic="float32"), 0.0
        in_float32: set[Tensor] = set()
        for kernel in kernels_of(graph):
            op = kernel.op
            is_plain = self.ends_float16(kernel) or not in_float32.isdisjoint(op.operands)
            total += (plain if is_plain else self).nanoseconds(kernel)
            if is_plain and self.is_delegated(kernel):
                in_float32.update(tensor for tensor in op.outputs if tensor.dtype == "float32")
        return total

    def with_callees(self, graph: Graph, known: dict[Graph, float] | None = None) -> float:
        """Both branches of an IF count. `known` holds the time of one call, since many operators may call one graph."""
        known, calls = {} if known is None else known, 0.0
        for op in graph.operators:
            for callee in op.subgraphs.values():
                if callee not in known:
                    known[callee] = self.with_callees(callee, known) + _CALL_NANOSECONDS * len(list(kernels_of(callee)))
                calls += _iterations(op) * known[callee]
        return self.total(graph) + calls

    def undelegated(self, graph: Graph) -> list[Kernel]:
        return [kernel for kernel in kernels_of(graph) if not self.is_delegated(kernel)]

    def is_worth_floats(self, gain: float, total: float, graph: Graph) -> bool:
        """Whoever names a CPU has no NPU to keep integers for, so then any gain counts."""
        return is_noticeable(gain, total, graph) if self.cpu == GENERIC else gain > 0


def is_noticeable(gain: float, total: float, graph: Graph) -> bool:
    """Where only the data tells how large a graph's tensors are, nanoseconds are not known."""
    return gain > max(_MIN_SHARE * total, 0 if has_open_length(graph) else _MIN_NANOSECONDS)


def _iterations(op: Operator) -> int:
    """Recurrent layers count up to a constant. Any other loop is taken to run once."""
    tests = op.subgraphs["cond_subgraph_index"].operators if op.kind == "WHILE" else []
    limits = [test.operand(1) for test in tests if test.kind == "LESS" and test.operand(1).dtype == "int32"]
    return max(min((int(t.array().item()) for t in limits if t.is_constant and t.size == 1), default=1), 1)


def kernels_of(graph: Graph) -> Iterator[Kernel]:
    """Of a finished graph. Constants are unpacked once, as it loads, so that is left out."""
    unpacked = {op.outputs[0]: op.operand(0) for op in graph.operators if _unpacks(op)}
    for op in graph.operators:
        if not _unpacks(op):
            role = record_of(op).weights
            weights = op.input(role.position) if role else None
            if weights in unpacked:
                yield Kernel(op, "weight-only", WeightScheme.of(unpacked[weights]))
            else:
                yield Kernel(op, _precision(op), WeightScheme.of(weights) if weights and weights.is_constant else None)


def _unpacks(op: Operator) -> bool:
    return op.kind == "DENSIFY" or (
        op.kind == "DEQUANTIZE" and (op.operand(0).is_constant or op.operand(0).dtype == "float16")
    )


def _precision(op: Operator) -> str:
    record = record_of(op)
    weights = [tensor for tensor in map(op.input, record.weight_positions) if tensor and tensor.is_constant]
    for tensor in (*(op.operand(position) for position in record.data_inputs(op)), *op.outputs):
        if tensor.quantization and tensor not in weights:
            return tensor.dtype
    return "dynamic" if any(tensor.quantization for tensor in weights) else "float32"
