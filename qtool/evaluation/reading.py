"""How a model's outputs are read by whoever uses them: some not at all, and some through a sigmoid or a softmax."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from qtool.errors import UsageError
from qtool.evaluation.metric import Outputs
from qtool.model import Array, Graph, Model, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms.cut import before_opaque_operators


def sigmoid(values: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values))


def softmax(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        powers = np.exp(values - values.max(-1, keepdims=True, initial=-np.inf))
        return np.asarray(powers / powers.sum(-1, keepdims=True))


FUNCTIONS = {"sigmoid": sigmoid, "softmax": softmax}
# A second such function would squeeze their errors out of sight.
_APPLIED = ("LOGISTIC", "SOFTMAX")


class Reading(NamedTuple):
    """--logits and --ignore-output, by the positions of one graph's outputs."""

    ignored: frozenset[int]
    functions: dict[int, str]  # keys of FUNCTIONS

    @classmethod
    def of(cls, graph: Graph, logits: Sequence[str] = (), ignore_output: Sequence[str] = ()) -> Reading:
        """What matches nothing here is left for another signature; `resolve_outputs` is what complains."""
        ports = list(enumerate(graph.outputs))
        ignored = {at for at, tensor in ports for pattern in ignore_output if _matches(pattern, at, tensor.name)}
        functions = {at: how for at, t in ports for name, how in map(_split, logits) if name in (t.name, str(at))}
        return cls(frozenset(ignored), functions)

    def apply(self, outputs: Outputs) -> Outputs:
        """Ignored outputs keep their places."""
        return [self.read(position, values) for position, values in enumerate(outputs)]

    def read(self, position: int, values: Array) -> Array:
        return FUNCTIONS[self.functions[position]](values) if position in self.functions else values


class _Port(NamedTuple):
    position: int | None  # None for what is handed to a custom operator, which only `quantize` measures
    tensor: Tensor
    names: list[str]  # its own, and those in signatures
    last_step: str | None  # the kind of operator that computed its values


def resolve_outputs(
    model: Model, logits: Sequence[str], ignore_output: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Checks both flags, and spells them with tensor names, which stay true where a graph is cut short."""
    if not logits and not ignore_output:
        return (), ()
    ports = _ports(model)
    spelled: list[str] = []
    for output, function in map(_split, logits):
        found = [port for port in ports if output in port.names] or [p for p in ports if output == str(p.position)]
        if not found:
            raise _no_output(f"--logits {output}", ports, " A function is =sigmoid or =softmax." * ("=" in output))
        for port in found:
            if function == "softmax" and port.tensor.shape[-1:] == (1,):
                raise UsageError(f"--logits {output}: a softmax over one value is always 1. Use {output}=sigmoid.")
            if not port.tensor.dtype.startswith("float") and not port.tensor.quantization:
                raise UsageError(f"--logits {output}: that output is {port.tensor.dtype}, so it holds no logits.")
            if port.last_step in _APPLIED:
                raise UsageError(
                    f"--logits {output}: that output has been through {port.last_step}. Leave out the flag."
                )
            spelled.append(f"{_own_name(port, ports)}={function}")
    ignored: list[_Port] = []
    for pattern in ignore_output:
        if not (found := [p for p in ports if any(_matches(pattern, p.position, name) for name in p.names)]):
            raise _no_output(f"--ignore-output {pattern}", ports)
        ignored += found
    for graph in model.entry_graphs():
        if graph.outputs and {port.tensor for port in ignored} >= set(graph.outputs):
            raise UsageError("--ignore-output leaves no output to measure. Name fewer.")
    return tuple(spelled), tuple(glob.escape(_own_name(port, ports)) for port in ignored)


def _ports(model: Model) -> list[_Port]:
    aliases = [pair for signature in model.signatures for pair in signature.outputs.items()]
    ports = []
    for graph in model.entry_graphs():
        measured = before_opaque_operators(model).graphs[model.graphs.index(graph)].outputs
        for position, tensor in [*enumerate(graph.outputs), *((None, t) for t in measured if t not in graph.outputs)]:
            names = [tensor.name, *(name for name, t in aliases if t is tensor)]
            ports.append(_Port(position, tensor, names, _last_step(graph, tensor)))
    return ports


def _last_step(graph: Graph, tensor: Tensor) -> str | None:
    writers = graph.producers()
    while (op := writers.get(tensor)) and has_trait(op, Trait.REORDERS):
        tensor = op.operand(0)
    return op.kind if op else None


def _own_name(port: _Port, ports: list[_Port]) -> str:
    is_shared = any(other.tensor.name == port.tensor.name and other.tensor is not port.tensor for other in ports)
    return str(port.position) if is_shared or not port.tensor.name else port.tensor.name


def _split(flag: str) -> tuple[str, str]:
    output, sign, function = flag.rpartition("=")
    return (output, function.lower()) if sign and function.lower() in FUNCTIONS else (flag, "sigmoid")


def _matches(pattern: str, position: int | None, name: str) -> bool:
    return pattern in (name, str(position)) or fnmatchcase(name, pattern)


def _no_output(flag: str, ports: list[_Port], more: str = "") -> UsageError:
    listed = ", ".join(f"{port.position} ({port.names[-1]})" for port in ports if port.position is not None)
    return UsageError(f"{flag}: the model has no such output. Give one of these by index or name: {listed}.{more}")
