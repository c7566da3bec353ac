"""A graph's inputs as data sees them: their names, and the shapes and values that they take."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from qtool.data.arrays import require_numeric
from qtool.data.options import DataOptions
from qtool.errors import FileError, UsageError
from qtool.model import Array, Graph, Model, Tensor
from qtool.transforms.missing_values import takes_nan

Shape = tuple[int, ...]

MAX_SAMPLE_ELEMENTS = 1 << 28
_FED_TYPES = ("float16", "float32", "float64", "int", "uint", "bool", "complex")


class Port:
    def __init__(self, tensor: Tensor, names: tuple[str, ...], shape: Shape, is_state: bool, takes_nan: bool) -> None:
        """`names` has those of the signatures first. In `shape`, -1 takes any length."""
        self.tensor, self.names, self.shape, self.is_state = tensor, names, shape, is_state
        self.takes_nan = takes_nan  # for a missing value
        self.is_quantized = tensor.quantization is not None and "int" in tensor.dtype
        self.batch = max(shape[0], 1) if len(shape) > 1 else 1
        self.single = (self.batch, *shape[1:]) if len(shape) > 1 else shape  # with a free batch axis set to 1
        self.fit = lru_cache(maxsize=64)(self._fit)

    def __str__(self) -> str:
        return f"input {self.names[0]!r}"

    @cached_property
    def dtype(self) -> np.dtype[np.generic]:
        return np.dtype("float32" if self.is_quantized else self.tensor.dtype)

    def _fit(self, shape: Shape) -> Shape | None:
        """The shape in which the model takes a whole sample of this shape, if it does."""
        return shape if _matches(shape, self.shape) else _loosely(shape, self.single)

    def fit_row(self, shape: Shape) -> Shape | None:
        """The same for one entry of a batch of several."""
        return _loosely(shape, self.shape[1:]) if self.batch > 1 else None

    def takes(self, shape: Shape) -> bool:
        return self.fit(shape) is not None or self.fit_row(shape) is not None

    def misfit(self, source: str, shape: Shape) -> FileError:
        found, wanted = ([n for n in axes if n != 1] for axes in (shape, self.single))
        if len(wanted) > 1 and sorted(found[-len(wanted) :]) == sorted(wanted) and found[-len(wanted) :] != wanted:
            remedy = "The axes are in another order: transpose the data."
        else:
            remedy = "Check that it is data for this model. Axis 0 of an array counts samples; a folder has one a file."
        return FileError(source, f"has shape {list(shape)}, but {self} takes {list(self.shape)}", remedy)

    def zeros(self) -> Array:
        return np.zeros(
            [n if n >= 0 else saved for n, saved in zip(self.shape, self.tensor.shape, strict=True)], self.dtype
        )

    def convert(self, values: Array, source: str) -> Array:
        """The same values in the type that the model takes. Integers of a quantized input's own type are its codes."""
        if values.dtype == self.dtype:
            return values
        if self.is_quantized and values.dtype.name == self.tensor.dtype:
            assert self.tensor.quantization is not None
            return self.tensor.quantization.dequantize(values)
        require_numeric(values.dtype, source)
        if values.dtype.kind == "c" and self.dtype.kind != "c":
            raise FileError(source, f"holds complex numbers, but {self} takes {self.dtype}", "Give real values.")
        with np.errstate(invalid="ignore", over="ignore"):
            converted = values.astype(self.dtype)
            lost = np.isinf(converted) & np.isfinite(values) if self.dtype.kind in "fc" else converted != values
        if lost.any():
            cause = f"holds {values[lost].flat[0]}, which does not fit {self} of type {self.dtype}"
            raise FileError(source, cause, "Check the values, and the order of the inputs.")
        return converted


def _matches(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    return len(shape) == len(wanted) and all(n > 0 if w < 0 else n == w for n, w in zip(shape, wanted, strict=True))


def _loosely(shape: Shape, wanted: Shape) -> Shape | None:
    """Axes of length 1 may be missing or extra, and a fixed shape may come flat. Nothing is ever transposed."""
    for kept in (range(len(wanted)), range(wanted[:1] == (1,), len(wanted)), _long_axes(wanted)):
        for lengths in (shape, [shape[axis] for axis in _long_axes(shape)]):
            if _matches(lengths, [wanted[axis] for axis in kept]):
                found = dict(zip(kept, lengths, strict=True))
                return tuple(found.get(axis, 1) for axis in range(len(wanted)))
    flat = len(_long_axes(shape)) == 1 and -1 not in wanted
    return wanted if flat and math.prod(shape) == math.prod(wanted) else None


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, length in enumerate(shape) if length != 1]


class Entry(NamedTuple):
    """A graph that users call."""

    model: Model
    graph_index: int
    keys: tuple[str, ...]  # of its signatures
    ports: tuple[Port, ...]
    feedback: tuple[tuple[int, int], ...]  # (output position, input position)
    fed: tuple[Port, ...] = ()  # the inputs that one source is for, if not all

    @property
    def needed(self) -> list[Port]:
        """The inputs that data cannot leave out."""
        return list(self.fed) or [port for port in self.ports if not port.is_state] or list(self.ports)

    def only(self, port: Port) -> Entry:
        """For data that feeds just this input."""
        return self._replace(fed=(port,))

    def ports_for(self, count: int) -> Sequence[Port] | None:
        """The inputs that so many arrays in model order stand for."""
        return next((ports for ports in (self.fed or self.ports, self.needed) if len(ports) == count), None)

    def layout(self, size: int, item_size: Callable[[Port], int]) -> dict[Port, Shape] | None:
        """The shapes of the inputs that fill `size` when laid end to end: of a whole sample, else of one row."""
        for ports in (self.fed or self.ports, self.needed):
            for shapes in ({port: port.single for port in ports}, {port: port.shape[1:] for port in ports}):
                fixed = all(-1 not in shape and port.takes(shape) for port, shape in shapes.items())
                if fixed and size == sum(math.prod(shape) * item_size(port) for port, shape in shapes.items()):
                    return shapes
        return None

    def describe_size(self, unit: str, item_size: Callable[[Port], int] = lambda port: 1) -> str:
        shapes = ", ".join(str(list(port.single)) for port in self.needed)
        if any(-1 in port.single for port in self.needed):
            return f"the dynamic shape {shapes}, which --input-shape can fix"
        return f"{sum(math.prod(port.single) * item_size(port) for port in self.needed):,} {unit} for {shapes}"

    def require_feedable(self) -> None:
        if not self.ports:
            raise FileError(self.model.path, "has no inputs, so it takes no data", "Leave the data out.")
        for port in self.ports:
            if not port.tensor.dtype.startswith(_FED_TYPES) or port.tensor.dtype in ("int2", "int4", "uint4"):
                cause = f"{port} has type {port.tensor.dtype}, which qtool cannot feed"
                raise FileError(self.model.path, cause, "Export the model with inputs of plain numbers.")
            if abs(math.prod(port.shape)) > MAX_SAMPLE_ELEMENTS:
                cause = f"{port} of shape {list(port.shape)} is over the limit of {MAX_SAMPLE_ELEMENTS:,} values"
                raise FileError(self.model.path, cause, "Export the model with a smaller batch.")


def entries(model: Model, options: DataOptions) -> list[Entry]:
    graphs = model.entry_graphs()
    inputs = [name for graph in graphs for names in _names(model, graph, "inputs") for name in names]
    ports = [names for graph in graphs for names in _names(model, graph, "outputs")]
    outputs = [name for names in ports for name in names]
    _require_known("--input-shape", "input", options.input_shapes, inputs)
    pairs = [each for output, state in options.state for each in _expanded(output, state, ports, inputs)]
    options = options._replace(state=pairs)
    _require_known("--state", "output", (pair[0] for pair in pairs), outputs)
    _require_known("--state", "input", (pair[1] for pair in pairs), inputs)
    found = [_entry(model, graph, options) for graph in graphs]
    if sum(len(entry.feedback) for entry in found) < len(set(pairs)):
        raise UsageError("--state needs an output and an input of the same signature, and each input only once.")
    return found


def _expanded(output: str, state: str, ports: list[tuple[str, ...]], inputs: list[str]) -> list[tuple[str, str]]:
    """A `*` in both pairs each output with the input in whose name it stands for the same text."""
    if "*" not in output or any(output in names for names in ports):
        return [(output, state)]
    if output.count("*") != state.count("*"):
        raise UsageError(f"--state {output}={state} needs each * on both sides, as in 'cache_out_*=cache_in_*'.")
    pattern, pairs = re.compile("(.*)".join(map(re.escape, output.split("*")))), []
    for names in ports:  # an output has a name in each signature, and one as a tensor
        matches = filter(None, map(pattern.fullmatch, names))
        found = [(m.string, "".join(map(operator.add, state.split("*"), (*m.groups(), "")))) for m in matches]
        pairs += sorted(found, key=lambda pair: pair[1] not in inputs)[:1]
    return pairs or [(output, state)]


def _names(model: Model, graph: Graph, side: str) -> list[tuple[str, ...]]:
    aliases = [item for s in model.signatures if s.graph is graph for item in getattr(s, side).items()]
    originals = getattr(model.conversion, side, {})
    aliases += [(originals[t.name].name, t) for t in getattr(graph, side) if t.name in originals]
    return [(*(name for name, t in aliases if t is tensor), tensor.name) for tensor in getattr(graph, side)]


def _require_known(flag: str, side: str, given: Iterable[str], known: list[str]) -> None:
    for name in given:
        if name not in known:
            raise UsageError(f"{flag}: the model has no {side} {name!r}. It has: {', '.join(dict.fromkeys(known))}.")


def _entry(model: Model, graph: Graph, options: DataOptions) -> Entry:
    inputs, outputs = _names(model, graph, "inputs"), _names(model, graph, "outputs")
    sources = {}
    for output_name, input_name in options.state:
        output, position = _position(output_name, outputs), _position(input_name, inputs)
        if output is not None and position is not None:
            _require_alike(model, graph.outputs[output], graph.inputs[position], f"--state {output_name}={input_name}")
            sources[position] = output
    ports = tuple(
        Port(tensor, names, _shape(tensor, names, options), position in sources, takes_nan(graph, tensor))
        for position, (tensor, names) in enumerate(zip(graph.inputs, inputs, strict=True))
    )
    keys = tuple(signature.key for signature in model.signatures if signature.graph is graph)
    return Entry(model, model.graphs.index(graph), keys, ports, tuple((o, i) for i, o in sources.items()))


def _position(name: str, names: list[tuple[str, ...]]) -> int | None:
    return next((position for position, known in enumerate(names) if name in known), None)


def _require_alike(model: Model, output: Tensor, state: Tensor, flag: str) -> None:
    if model.conversion:
        ports = model.conversion.outputs.get(output.name), model.conversion.inputs.get(state.name)
        if len({port.axes if port and port.is_moved else () for port in ports}) > 1:
            raise UsageError(f"{flag}: the converter gave the two different layouts. Export it with litert-torch.")
    if output.size != state.size and -1 not in (*output.declared_shape, *state.declared_shape):
        raise UsageError(f"{flag}: the output has shape {list(output.shape)} and the input {list(state.shape)}.")


def _shape(tensor: Tensor, names: tuple[str, ...], options: DataOptions) -> Shape:
    """What --input-shape gives, else what the model declares."""
    signature = tensor.shape_signature
    declared = tuple(signature if signature and len(signature) == len(tensor.shape) else tensor.shape)
    given = next((tuple(options.input_shapes[name]) for name in names if name in options.input_shapes), None)
    if given is None:
        return declared
    if min(given, default=1) < 1 or not _matches(given, declared):
        raise UsageError(
            f"--input-shape: {list(given)} does not fit input {names[0]!r} of shape {list(declared)}."
            " Only the axes marked -1 can change."
        )
    if math.prod(given) > MAX_SAMPLE_ELEMENTS:
        raise UsageError(f"--input-shape: {list(given)} is over the limit of {MAX_SAMPLE_ELEMENTS:,} values.")
    return given
