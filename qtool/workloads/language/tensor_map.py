"""Finds the tensors of the decode signature that the prefill signature computes too, for many tokens at once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from qtool.model import Tensor
from qtool.workloads.language.ports import Ports

_SMALL_BYTES = 1 << 16  # converters store a small constant once for each graph, so those go by their content


def map_tensors(decode: Ports, prefill: Ports) -> dict[Tensor, Tensor]:
    """Both of a pair are made by the same operators from the same weights, and hold one row for each token."""
    numbers: dict[Hashable, int] = {}
    in_prefill: dict[int, Tensor] = {}
    for tensor, number in _derivations(prefill, numbers).items():
        if tensor.shape and tensor.size == prefill.length * tensor.shape[-1]:
            in_prefill.setdefault(number, tensor)
    return {
        tensor: match
        for tensor, number in _derivations(decode, numbers).items()
        if (match := in_prefill.get(number)) and tensor.shape[-1:] == match.shape[-1:] == (tensor.size,)
    }


def _derivations(ports: Ports, numbers: dict[Hashable, int]) -> dict[Tensor, int]:
    """A number for the way in which each activation follows from the layers' outputs and the tokens."""
    derived = {port: numbers.setdefault(role, len(numbers)) for role, port in ports.tokens.items()}
    uses: Counter[Hashable] = Counter()

    def describe(tensor: Tensor) -> Hashable:
        if tensor.data is None:
            return derived.get(tensor, tensor)
        return (tensor.data.read().tobytes(),) if tensor.data.nbytes <= _SMALL_BYTES else tensor.data

    for op in ports.graph.operators:
        source = op.input(0)
        if op.kind == "RESHAPE" and source in derived:
            assert source is not None
            if "int" in source.dtype or source.shape[-1:] == op.outputs[0].shape[-1:]:
                derived[op.outputs[0]] = derived[source]
                continue
        if op.kind == "FULLY_CONNECTED" and op.operand(1).is_constant:
            # Signatures spell attention in different ways, so a layer is known by its weights alone.
            uses[op.operand(1).data] += 1
            way: Hashable = (op.operand(1).data, uses[op.operand(1).data])
        else:
            way = (op.label, repr(op.options), *map(describe, op.operands))
        for position, output in enumerate(op.outputs):
            derived[output] = numbers.setdefault((way, position), len(numbers))
    return derived
