"""Recognizes a decoder, and makes the copy of it that qtool runs.

Whatever the export, that copy has fixed shapes and builtin operators, writes its own caches, and has no more room in
them than a passage needs. It shares the model's weights, and is never written.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from qtool.model import Model, Operator, Signature, Tensor
from qtool.runtime.probe import probe
from qtool.transforms.canonicalize.fix_shapes import fix_shapes
from qtool.transforms.canonicalize.inline_composites import inline_composites
from qtool.transforms.canonicalize.replace_custom import is_replaceable
from qtool.transforms.editing import has_fixed_shape
from qtool.workloads.language.delta_rule import spell_out_delta_rule
from qtool.workloads.language.ports import Ports, StateLayout, Unrecognized, listed, paired_caches, read_ports
from qtool.workloads.language.short_caches import sequence_axes, shorten_caches
from qtool.workloads.language.split_caches import join_auxiliary

# Long enough to show attention at work, and short enough for many different passages. It is also within the sliding
# window of every export that does not state its own.
PASSAGE_TOKENS = 256
_OPEN_PREFILL = 64  # tokens, where the export leaves that open


class Decoder(NamedTuple):
    model: Model  # the copy
    sources: Mapping[Operator, Operator]  # the original of each of its operators that has one
    decode_index: int  # of the original's graph
    decode: Ports
    prefill: Ports | None  # the one that suits a passage best
    context: int  # the tokens that the export's caches hold, or those of a passage if it leaves that open

    @property
    def signatures(self) -> list[Ports]:
        return [ports for ports in (self.prefill, self.decode) if ports]

    @property
    def logits(self) -> Tensor:
        assert self.decode.logits is not None
        return self.decode.logits

    @property
    def vocabulary(self) -> int:
        return self.logits.shape[-1]

    @property
    def chunk(self) -> int:
        """Every passage is a multiple of so many tokens."""
        return self.prefill.length if self.prefill else 1

    @property
    def passage_length(self) -> int:
        return max(min(PASSAGE_TOKENS, self.context) // self.chunk, 1) * self.chunk


def recognize(original: Model, layout: StateLayout, auxiliary: Model | None = None) -> Decoder:
    model = original.copy()
    sources = dict(zip(model.operators(), original.operators(), strict=True))
    indices = {signature: model.graphs.index(signature.graph) for signature in model.signatures}
    if auxiliary:
        join_auxiliary(model, auxiliary)
    _fix_open_shapes(model, layout)
    decode = _find_decode(model, layout)
    context = _context(decode, layout)
    prefill = _choose_prefill(model, layout, decode, context)
    decoder = Decoder(model, sources, indices[decode.signature], decode, prefill, context)
    model.signatures = [ports.signature for ports in decoder.signatures]
    model.graphs = list(dict.fromkeys(graph for ports in decoder.signatures for graph in ports.graph.with_callees()))
    for graph in model.graphs:
        spell_out_delta_rule(graph)
    if custom := sorted({op.label for op in model.operators() if op.kind == "CUSTOM" and not is_replaceable(op)}):
        raise Unrecognized(f"LiteRT has no kernel for its custom operator {', '.join(custom)}")
    # A prefill that fills the passage is still followed by a few steps.
    shorten_caches(model, decoder.signatures, context, max(PASSAGE_TOKENS, decoder.chunk + PASSAGE_TOKENS // 2))
    return decoder


def _fix_open_shapes(model: Model, layout: StateLayout) -> None:
    shapes = {}
    for signature in model.signatures:
        caches = paired_caches(signature, layout)
        length = 1 if signature.key.startswith("decode") else _OPEN_PREFILL
        for tensor in signature.inputs.values() if caches else ():
            if not has_fixed_shape(tensor):
                shapes[tensor] = _fixed_shape(tensor, length, tensor in caches)
    if shapes:
        inline_composites(model)  # shapes are not followed into them
        fix_shapes(model, shapes, probe)
        for graph in model.graphs:
            graph.tidy()


def _fixed_shape(tensor: Tensor, length: int, is_cache: bool) -> tuple[int, ...]:
    """Masks end in [tokens, context]. Anything else has its tokens after the batch."""
    rank = len(tensor.declared_shape)
    if is_cache:
        sizes = dict.fromkeys(range(1, rank), PASSAGE_TOKENS)
    elif rank > 2 and tensor.declared_shape[-1] < 0:
        sizes = {rank - 2: length, rank - 1: PASSAGE_TOKENS}
    else:
        sizes = {min(rank - 1, 1): length}
    return tuple(sizes.get(axis, 1) if size < 0 else size for axis, size in enumerate(tensor.declared_shape))


def _find_decode(model: Model, layout: StateLayout) -> Ports:
    faults = []
    for signature in sorted(model.signatures, key=lambda each: not each.key.startswith("decode")):
        try:
            if (ports := read_ports(signature, layout)).length == 1 and ports.logits:
                return ports
        except Unrecognized as fault:
            faults.append(f"signature {signature.key!r} {fault}")
    raise Unrecognized(faults[0] if faults else f"no signature takes one token and returns logits; {_ports_of(model)}")


def _ports_of(model: Model) -> str:
    graph = model.graphs[0]
    inputs, outputs = (listed({tensor.name: tensor for tensor in side}) for side in (graph.inputs, graph.outputs))
    return f"its inputs are {inputs} and its outputs {outputs}"


def _context(decode: Ports, layout: StateLayout) -> int:
    widths = [mask.tensor.shape[-1] for mask in decode.masks.values() if not mask.is_local]
    slots = [cache.shape[axis] for cache, axis in sequence_axes(decode).items()]
    context = min(widths) if widths else max(slots or [max(cache.shape) for cache in decode.caches])
    rings = {name: mask.tensor for name, mask in decode.masks.items() if mask.tensor.shape[-1] < context}
    if rings and not layout.window:
        raise Unrecognized(f"only a bundle's executor metadata tells the sliding window of {listed(rings)}")
    return context


def _choose_prefill(model: Model, layout: StateLayout, decode: Ports, context: int) -> Ports | None:
    def suiting(signature: Signature) -> Ports | None:
        try:
            ports = read_ports(signature, layout, decode)
        except Unrecognized:
            return None
        is_alike = ports.cache_shapes == decode.cache_shapes and ports.tokens.keys() == decode.tokens.keys()
        return ports if is_alike and 1 < ports.length <= context else None

    prefills = list(filter(None, map(suiting, model.signatures)))
    # Half of a passage at most, so that some of it is left to decode.
    if short := [ports for ports in prefills if 2 * ports.length <= min(PASSAGE_TOKENS, context)]:
        return max(short, key=lambda ports: ports.length)
    return min(prefills, key=lambda ports: ports.length, default=None)
