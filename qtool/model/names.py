"""Short names for tensors, whose own run to hundreds of characters once a converter has fused layers.

A flag that names a tensor takes its full name, its short name, or its index in the first graph.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from typing import NamedTuple

from qtool.model.graph import Model
from qtool.model.tensor import Tensor

_LONGEST = 44
# litert-torch names each level by its class and its attribute, as in torch.nn.modules.conv.Conv2d_conv_dw.
_TORCH_LEVEL = re.compile(r"(?:\w+\.)+_?[A-Z][A-Za-z0-9]*(?:_(.+))?")
_TF_MODULE = re.compile(r"^(?:tf\.(?:\w+\.)*)(?=\w+$)")  # as in tf.nn.convolution_3
_LAYER_WORD = re.compile(r"conv|linear|matmul|depthwise|einsum", re.IGNORECASE)


class Place(NamedTuple):
    """Identifies a tensor of the user's file, in its copies too. Names alone may repeat or be empty."""

    name: str
    graph_index: int
    position: int


def place_of(tensor: Tensor) -> Place | None:
    """For a copy whose origins were marked."""
    return Place(tensor.name, tensor.origin[0], tensor.origin[1]) if tensor.origin else None


def places_named(model: Model, word: str) -> frozenset[Place]:
    """What a short name, an index or a glob over short names stands for. Full names come first, and give none."""
    if any(tensor.name == word or fnmatchcase(tensor.name, word) for tensor in model.tensors()):
        return frozenset()
    names = short_names(model)
    places = {
        tensor: Place(tensor.name, number, index)
        for number, graph in enumerate(model.graphs)
        for index, tensor in enumerate(graph.tensors)
    }
    found = [place for tensor, place in places.items() if names[tensor] == word]
    found = found or [place for place in places.values() if not place.graph_index and str(place.position) == word]
    return frozenset(found or (place for tensor, place in places.items() if fnmatchcase(names[tensor], word)))


def short_names(model: Model) -> dict[Tensor, str]:
    """Distinct within each graph. Where several would be alike, all but the foremost end in @ and their index."""
    layers = _results_of_layers(model)
    ports = {tensor for graph in model.entry_graphs() for tensor in (*graph.inputs, *graph.outputs)}
    full_names = {tensor.name for graph in model.graphs for tensor in graph.tensors}
    is_wordy = any(len(name) > _LONGEST for name in full_names)
    # A flag would read these as another tensor or as a type of operator.
    reserved = {name.upper() for name in full_names | {op.label for op in model.operators()}}
    names: dict[Tensor, str] = {}
    taken: dict[str, str] = {}  # with the full name, since signatures repeat the same layers
    for number, graph in enumerate(model.graphs):
        counts = Counter(tensor.name for tensor in graph.tensors)
        rivals = defaultdict(list)
        for index, tensor in enumerate(graph.tensors):
            is_kept = (tensor in ports or not is_wordy) and len(tensor.name) <= _LONGEST
            stem = tensor.name if is_kept else abbreviated(tensor.name, is_layer=tensor in layers)
            rivals[stem].append((tensor.name != stem, tensor not in layers, tensor.is_constant, index))
        for stem, ranked in rivals.items():
            for rank, (is_changed, *_, index) in enumerate(sorted(ranked)):
                tensor = graph.tensors[index]
                is_free = stem and not (is_changed and (stem.isdecimal() or stem.upper() in reserved))
                if (
                    is_free
                    and not rank
                    and counts[tensor.name] == 1
                    and taken.setdefault(stem, tensor.name) == tensor.name
                ):
                    names[tensor] = stem
                else:
                    names[tensor] = f"{stem}@{number}.{index}" if number else f"{stem}@{index}"
    return names


def _results_of_layers(model: Model) -> set[Tensor]:
    """Of the operators whose second operand is a matrix of weights, as stored or just unpacked."""
    unpacked: set[Tensor] = set()
    results: set[Tensor] = set()
    for op in model.operators():
        if op.operands and all(tensor.is_constant or tensor in unpacked for tensor in op.operands):
            unpacked.update(op.outputs)
        elif (weights := op.input(1)) and (weights.is_constant or weights in unpacked) and _is_matrix(weights):
            results.update(op.outputs)
    return results


def _is_matrix(tensor: Tensor) -> bool:
    return tensor.dtype not in ("int32", "int64") and sum(side > 1 for side in tensor.shape) > 1


def abbreviated(name: str, *, is_layer: bool = False) -> str:
    """The path of the module that computes the tensor. A layer is named for its weights, not for what was fused."""
    paths = [part.split("/") for part in name.split(";") if part and not part.isdecimal()] or [[name]]
    levels = paths[0]
    if is_layer and (own := [path for path in paths if _LAYER_WORD.search(path[-1])]):
        # A converter also lists layers that merely share a constant. Those lie further off, or come first.
        levels = max(reversed(own), key=lambda path: sum(map(str.__eq__, path[:-1], paths[0][:-1])))
    if all(modules := [_TORCH_LEVEL.fullmatch(level) for level in levels]):
        levels, separator = [match[1] for match in modules if match and match[1]] or [levels[0].split(".")[-1]], "."
    else:
        if len(levels) > 2:  # TensorFlow's paths start with the model, and end with the operator
            is_operator = levels[-1][:1].isupper() or (is_layer and _LAYER_WORD.search(levels[-1]))
            levels = levels[1 : -1 if is_operator else None]
        levels, separator = [_TF_MODULE.sub("", level) for level in levels], "/"
    while len(levels) > 1 and len(separator.join(levels)) > _LONGEST:
        levels = levels[1:]
    return re.sub(r"[^\w./:-]", "_", separator.join(levels)[-_LONGEST:]).lstrip("-")


def readable(name: str) -> str:
    """For a warning, which only has to show the place."""
    return abbreviated(name) if len(name) > _LONGEST else name


class ShortNames:
    """The short names of a user's model, by what is left of its tensors in a result: a name, and maybe an origin."""

    def __init__(self, model: Model) -> None:
        self._model, self._names = model, short_names(model)
        self._by_full_name = {tensor.name: name for tensor, name in reversed(self._names.items())}
        self._made: Counter[str] = Counter()

    def of(self, tensor: Tensor) -> str:
        if tensor in self._names:
            return self._names[tensor]
        if (place := place_of(tensor)) and place.graph_index < len(self._model.graphs):
            for original in self._model.graphs[place.graph_index].tensors[place.position : place.position + 1]:
                if original.name == tensor.name:
                    return self._names[original]
        return self.of_name(tensor.name)

    def of_name(self, name: str) -> str:
        """What a transform added ends in + and a number, unless its own name is short."""
        if name not in self._by_full_name and len(name) > _LONGEST:
            self._made[stem := abbreviated(name)] += 1
            self._by_full_name[name] = f"{stem}+{self._made[stem]}"
        return self._by_full_name.get(name, name)
