"""Finds which tensor of a quantized graph stands for which tensor of the float graph."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from qtool.model import Array, Graph, Operator, Origin, Tensor
from qtool.operators import Trait, has_trait


class Match(NamedTuple):
    """quantized ≈ original * factors, along the last axis."""

    original: Tensor
    quantized: Tensor
    factors: Array | None = None


class Wiring:
    """A graph's connections, seen through its QUANTIZE and DEQUANTIZE operators."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = graph.producers()
        self.consumers = graph.consumers()
        self._sources: dict[Tensor, Tensor] = {}
        self._readers: dict[Tensor, list[Operator]] = {}
        for op in graph.operators:
            if has_trait(op, Trait.CONVERTS):
                self._sources[op.outputs[0]] = self.source(op.operand(0))
            else:
                for tensor in dict.fromkeys(map(self.source, op.operands)):
                    self._readers.setdefault(tensor, []).append(op)

    def source(self, tensor: Tensor) -> Tensor:
        """The tensor as it was before any conversion."""
        return self._sources.get(tensor, tensor)

    def producer(self, tensor: Tensor) -> Operator | None:
        return self.producers.get(self.source(tensor))

    def readers(self, tensor: Tensor) -> list[Operator]:
        return self._readers.get(self.source(tensor), [])

    def is_read(self, tensor: Tensor) -> bool:
        """LiteRT does not write those results of a call or a SPLIT that are not."""
        return bool(self.consumers.get(tensor)) or tensor in self.graph.outputs

    def activations(self, op: Operator) -> list[Tensor]:
        """The sources of the operator's inputs, without constants."""
        return [tensor for tensor in map(self.source, op.operands) if not tensor.is_constant]

    def coarsest(self, tensor: Tensor) -> Tensor:
        """Of the forms that every reader's copy passes through, the one with the largest step."""
        chain = [self.source(tensor)]
        while len(ops := self.consumers[chain[-1]]) == 1 and has_trait(ops[0], Trait.CONVERTS):
            if chain[-1] in self.graph.outputs:
                break
            chain.append(ops[0].outputs[0])
        return max(chain, key=lambda form: float(form.quantization.scale.max()) if form.quantization else 0.0)


def match_tensors(original: Wiring, quantized: Wiring, origins: dict[Tensor, Origin]) -> tuple[list[Match], str]:
    """Matches in the float graph's order of execution, and how they were found. Ports must be in the same order."""
    recorded = _by_origin(original, quantized, origins)
    found = recorded or _by_structure(original, quantized)
    matches = [
        found[tensor]._replace(quantized=quantized.coarsest(found[tensor].quantized))
        for tensor in _comparable(original.graph)
        if tensor in found and original.is_read(tensor) and quantized.is_read(found[tensor].quantized)
    ]
    return [match for match in matches if _is_real(match.quantized)], "origins" if recorded else "structure"


def could_be_same(tensor: Tensor, other: Tensor) -> bool:
    return tensor.size == other.size or any(not t.shape or -1 in t.declared_shape for t in (tensor, other))


def _is_real(tensor: Tensor) -> bool:
    return tensor.quantization is not None or tensor.dtype.startswith("float")


def _comparable(graph: Graph) -> list[Tensor]:
    """The float activations that depend on an input or on state."""
    live = dict.fromkeys(graph.inputs)
    unsteady: set[Tensor] = set()
    for op in graph.operators:
        if has_trait(op, Trait.VALUE_SHAPED) or unsteady.intersection(op.operands):
            unsteady.update(op.outputs)
        elif op.kind == "READ_VARIABLE" or any(tensor in live for tensor in op.operands):
            live.update(dict.fromkeys(op.outputs))
    return [tensor for tensor in live if tensor.dtype == "float32"]


def _by_origin(original: Wiring, quantized: Wiring, origins: dict[Tensor, Origin]) -> dict[Tensor, Match]:
    """Empty if the origins were recorded for another float file, in which tensors have other positions."""
    found: dict[Tensor, Match] = {}
    for tensor in quantized.graph.used_tensors():
        if origin := origins.get(tensor):
            if not 0 <= origin.tensor < len(original.graph.tensors):
                return {}
            twin = original.graph.tensors[origin.tensor]
            if twin.is_constant or not could_be_same(twin, tensor):
                return {}
            if origin.factors is None or (origin.factors.shape == twin.shape[-1:] and origin.factors.all()):
                found.setdefault(twin, Match(twin, tensor, origin.factors))
    return found


def _by_structure(original: Wiring, quantized: Wiring) -> dict[Tensor, Match]:
    """Grows matches inwards from the ports. Names, which converters reuse, only bridge the gaps that remain."""
    matcher = _Matcher(original, quantized)
    ports = [[*wiring.graph.inputs, *wiring.graph.outputs] for wiring in (original, quantized)]
    for port, twin in zip(*ports, strict=True):
        if twin is not port:  # else it stands for the parts of a split output
            matcher.pair(port, twin)
    matcher.grow()
    names = by_unique_name(quantized.graph.tensors)
    for name, tensor in by_unique_name(original.graph.tensors).items():
        if name in names and _kind(original, tensor) == _kind(quantized, names[name]):
            matcher.pair(tensor, names[name])
    matcher.grow()
    return {tensor: Match(tensor, twin) for tensor, twin in matcher.tensor_map.items()}


def by_unique_name(tensors: list[Tensor]) -> dict[str, Tensor]:
    counts = Counter(tensor.name for tensor in tensors)
    return {tensor.name: tensor for tensor in tensors if counts[tensor.name] == 1}


def _kind(wiring: Wiring, tensor: Tensor) -> str | None:
    op = wiring.producer(tensor)
    return op.label if op else None


class _Matcher:
    def __init__(self, original: Wiring, quantized: Wiring) -> None:
        self._original, self._quantized = original, quantized
        self.tensor_map: dict[Tensor, Tensor] = {}
        self._taken: set[Tensor] = set()

    def pair(self, tensor: Tensor, twin: Tensor) -> None:
        twin = self._quantized.source(twin)
        if (
            tensor not in self.tensor_map
            and twin not in self._taken
            and not twin.is_constant
            and could_be_same(tensor, twin)
        ):
            self.tensor_map[tensor] = twin
            self._taken.add(twin)

    def grow(self) -> None:
        for op in reversed(self._original.graph.operators):
            self._pair_inputs(op)
        for op in self._original.graph.operators:
            self._pair_outputs(op)

    def _pair_inputs(self, op: Operator) -> None:
        """A tensor has one producer, so going backwards is never ambiguous."""
        twin = next((self._quantized.producer(self.tensor_map[t]) for t in op.outputs if t in self.tensor_map), None)
        if twin and twin.label == op.label:
            for tensor, other in zip(op.inputs, twin.inputs, strict=False):
                if tensor and other and not tensor.is_constant and self._alike(tensor, other):
                    self.pair(tensor, other)

    def _pair_outputs(self, op: Operator) -> None:
        inputs = self._original.activations(op)
        if not inputs or not all(tensor in self.tensor_map for tensor in inputs):
            return
        wanted = [self.tensor_map[tensor] for tensor in inputs]
        candidates = [
            twin
            for twin in self._quantized.readers(wanted[0])
            if (twin.label, twin.activation, self._quantized.activations(twin)) == (op.label, op.activation, wanted)
            and not self._taken.intersection(twin.outputs)
        ]
        if len(candidates) == 1:
            for tensor, other in zip(op.outputs, candidates[0].outputs, strict=False):
                self.pair(tensor, other)

    def _alike(self, tensor: Tensor, other: Tensor) -> bool:
        """False where one graph has an operator that the other has folded away."""
        return _kind(self._original, tensor) == _kind(self._quantized, other)
