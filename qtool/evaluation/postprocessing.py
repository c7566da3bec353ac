"""How a model's outputs are read by whoever uses them: some not at all, and some through a sigmoid or a softmax."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from qtool.errors import UsageError
from qtool.evaluation.metric import Outputs
from qtool.evaluation.ranked_rows import as_sets, ranked_outputs
from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.model.names import short_names
from qtool.operators import Trait, has_trait, record_of
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.masked_outputs import SHALLOWEST_MASK, has_masks


def sigmoid(values: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * values))


def softmax(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        powers = np.exp(values - values.max(-1, keepdims=True, initial=-np.inf))
        return np.asarray(powers / powers.sum(-1, keepdims=True))


FUNCTIONS = {"sigmoid": sigmoid, "softmax": softmax}
# A second such function would squeeze their errors out of sight.
APPLIED = {"LOGISTIC": "sigmoid", "SOFTMAX": "softmax"}
# With those, what converters build a hard or a spelled-out sigmoid from.
_SQUASHING = {*APPLIED, "EXP", "MINIMUM", "RELU6", "RELU_0_TO_1"}
# Below this a sigmoid gives under 2%, so the values are all the same "no" to whoever reads them.
_BACKGROUND_LOGIT = -4.0


class OutputPostprocessing(NamedTuple):
    """--logits and --ignore-output, by the positions of one graph's outputs."""

    ignored: frozenset[int]
    functions: dict[int, str]  # keys of FUNCTIONS
    squashed: frozenset[int]  # a sigmoid or the like lies between these and the last layers
    ranked: dict[int, int]  # the axis of the rows, where a top-k or a suppression has sorted them

    @classmethod
    def of(cls, graph: Graph, logits: Sequence[str] = (), ignore_output: Sequence[str] = ()) -> OutputPostprocessing:
        """What matches nothing here is left for another signature; `resolve_outputs` is what complains."""
        ports = list(enumerate(graph.outputs))
        ignored = {at for at, tensor in ports for pattern in ignore_output if _matches(pattern, at, tensor.name)}
        functions = {at: how for at, t in ports for name, how in map(_split, logits) if name in (t.name, str(at))}
        tails = {at: {name for op in tail(graph, tensor) for name in (op.kind, op.activation)} for at, tensor in ports}
        squashed = frozenset(at for at, names in tails.items() if names & _SQUASHING)
        return cls(frozenset(ignored), functions, squashed, ranked_outputs(graph))

    def holds_logits(self, position: int, scores: Array) -> bool:
        """Whether these scores, from the float model's output, are logits and not probabilities."""
        if position in self.functions:
            return True
        if scores.size and (scores.min() < -0.5 or scores.max() > 1.5):  # a head without a sigmoid overshoots a little
            return True
        # The logits of a map or of many anchors would leave that range. A few may lie within it by chance.
        if position in self.squashed or (scores.ndim > 2 and scores.size > scores.shape[-1]):
            return False
        return not (
            scores.shape[-1:] > (1,) and scores.min(initial=0) >= 0 and np.allclose(scores.sum(-1), 1, atol=0.02)
        )

    def probabilities(self, position: int, scores: Array, reference: Array) -> Array:
        """`scores` are either model's, and `reference` the float model's."""
        function = FUNCTIONS[self.functions.get(position, "sigmoid")]
        return function(scores) if self.holds_logits(position, reference) else scores

    def comparable(self, reference: Outputs, actual: Outputs) -> tuple[Outputs, Outputs]:
        """Both models' outputs as they are read, and with sorted rows paired up. Ignored outputs keep their places."""
        wanted, got = ([self.read(at, values) for at, values in enumerate(side)] for side in (reference, actual))
        pairs = list(map(_unmasked, wanted, got))
        return as_sets([first for first, _ in pairs], [second for _, second in pairs], self.ranked)

    def read(self, position: int, values: Array) -> Array:
        return FUNCTIONS[self.functions[position]](values) if position in self.functions else values


def _unmasked(wanted: Array, got: Array) -> tuple[Array, Array]:
    """A mask is no signal: one of -1e9 would hide any error in the logits beside it. It only has to stay below them."""
    if wanted.shape != got.shape or not has_masks(wanted):
        return wanted, got
    is_low = wanted < SHALLOWEST_MASK
    floor = wanted.min(where=~is_low, initial=0) + _BACKGROUND_LOGIT
    return np.where(is_low, 0, wanted), np.where(is_low, np.maximum(got, floor) - floor, got)


def is_mostly_no(samples: Sequence[Array]) -> bool:
    """As the logits of a rare event are, and features, which are centred, are not."""
    return bool(np.mean([(values < _BACKGROUND_LOGIT).mean() for values in samples]) > 0.5)


def tail(graph: Graph, tensor: Tensor) -> set[Operator]:
    """The last layers ahead of a tensor, and all the operators from there on."""
    producers, found, waiting = graph.producers(), set(), [tensor]
    while waiting:
        if (op := producers.get(waiting.pop())) and op not in found:
            found.add(op)
            waiting += [] if record_of(op).is_layer else op.operands
    return found


class _Port(NamedTuple):
    position: int | None  # None for what is handed to a custom operator, which only `quantize` measures
    tensor: Tensor
    names: list[str]  # its own, its short one, and those in signatures
    last_step: str | None
    tensor_index: int | None  # in the first graph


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
        found = found or [port for port in ports if output == str(port.tensor_index)]
        if not found:
            raise _no_output(f"--logits {output}", ports, " A function is =sigmoid or =softmax." * ("=" in output))
        for port in found:
            if function == "softmax" and port.tensor.shape[-1:] == (1,):
                raise UsageError(f"--logits {output}: a softmax over one value is always 1. Use {output}=sigmoid.")
            if not port.tensor.dtype.startswith("float") and not port.tensor.quantization:
                raise UsageError(f"--logits {output}: that output is {port.tensor.dtype}, so it holds no logits.")
            if port.last_step in APPLIED:
                raise UsageError(
                    f"--logits {output}: that output has been through {port.last_step}. Leave out the flag."
                )
            spelled.append(f"{_own_name(port, ports)}={function}")
    ignored: list[_Port] = []
    for pattern in ignore_output:
        found = [port for port in ports if any(_matches(pattern, port.position, name) for name in port.names)]
        if not (found := found or [port for port in ports if pattern == str(port.tensor_index)]):
            raise _no_output(f"--ignore-output {pattern}", ports)
        ignored += found
    if ignored and {port.tensor for port in ignored} >= {t for graph in model.entry_graphs() for t in graph.outputs}:
        raise UsageError("--ignore-output leaves no output to measure. Name fewer.")
    return tuple(spelled), tuple(glob.escape(_own_name(port, ports)) for port in ignored)


def _ports(model: Model) -> list[_Port]:
    aliases = [pair for signature in model.signatures for pair in signature.outputs.items()]
    short, ports = short_names(model), []
    for graph in model.entry_graphs():
        measured = before_opaque_operators(model).graphs[model.graphs.index(graph)].outputs
        for position, tensor in [*enumerate(graph.outputs), *((None, t) for t in measured if t not in graph.outputs)]:
            names = [tensor.name, short.get(tensor, tensor.name), *(name for name, t in aliases if t is tensor)]
            index = graph.tensors.index(tensor) if graph is model.graphs[0] and tensor in graph.tensors else None
            ports.append(_Port(position, tensor, names, last_step(graph, tensor), index))
    return ports


def last_step(graph: Graph, tensor: Tensor) -> str | None:
    """The kind of operator that computed its values."""
    writers = graph.producers()
    while (op := writers.get(tensor)) and has_trait(op, Trait.REORDERS | Trait.CONVERTS):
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
