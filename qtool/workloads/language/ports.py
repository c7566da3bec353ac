"""Recognizes a decoder by its signatures: what each port means, and what to feed it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Graph, Model, Signature, Tensor

# Long enough to show attention at work, and short enough for many different passages. It is also within every
# sliding window in use, so that all masks can be plainly causal.
PASSAGE_TOKENS = 256

_NAMED_AT_MOST = 6
_MASKED = -1e30


class Unrecognized(Exception):
    """Says which ports stand in the way."""


class Ports(NamedTuple):
    """Of one signature."""

    signature: Signature
    tokens: Tensor  # their ids, or their embeddings if the embedder is a model of its own
    positions: Tensor
    masks: list[Tensor]
    caches: dict[Tensor, Tensor]  # each input, and the output that it is fed from
    logits: Tensor | None

    @property
    def graph(self) -> Graph:
        return self.signature.graph

    @property
    def length(self) -> int:
        """The tokens of one call."""
        return self.positions.size

    @property
    def takes_embeddings(self) -> bool:
        return "int" not in self.tokens.dtype

    def placement(self, start: int) -> dict[Tensor, Array]:
        """The positions and masks of a call whose first token is at `start`."""
        positions = np.arange(start, start + self.length)
        feeds: dict[Tensor, Array] = {
            self.positions: positions.astype(self.positions.dtype).reshape(self.positions.shape)
        }
        for mask in self.masks:
            visible = np.arange(mask.shape[-1]) <= positions[:, None]
            if mask.dtype != "bool":
                visible = np.where(visible, 0, max(_MASKED, float(np.finfo(mask.dtype).min))).astype(mask.dtype)
            feeds[mask] = np.ascontiguousarray(np.broadcast_to(visible, mask.shape))
        return feeds


class Decoder(NamedTuple):
    decode: Ports
    prefill: Ports | None  # the one that suits a passage best
    context: int  # the tokens that its caches hold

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


def recognize(model: Model, cache_outputs: Mapping[str, str] | None = None) -> Decoder:
    """`cache_outputs` names the output for each cache's input, where the two names differ."""
    found, faults = [], []
    for signature in sorted(model.signatures, key=lambda each: not each.key.startswith("decode")):
        try:
            found.append(_ports(signature, cache_outputs or {}))
        except Unrecognized as fault:
            faults.append(f"signature {signature.key!r} {fault}")
    decode = next((ports for ports in found if ports.length == 1 and ports.logits), None)
    if decode is None:
        graph = model.graphs[0]
        ports = f"its inputs are {_listed(_by_name(graph.inputs))} and its outputs {_listed(_by_name(graph.outputs))}"
        raise Unrecognized(faults[0] if faults else f"no signature takes one token and returns logits; {ports}")
    masked = [mask.shape[-1] for mask in decode.masks]
    context = min(masked) if masked else max(max(cache.shape) for cache in decode.caches)
    prefills = [ports for ports in found if 1 < ports.length <= context and _layout(ports) == _layout(decode)]
    # Half of a passage at most, so that some of it is left to decode.
    short = [ports for ports in prefills if 2 * ports.length <= min(PASSAGE_TOKENS, context)]
    if short:
        return Decoder(decode, max(short, key=lambda ports: ports.length), context)
    return Decoder(decode, min(prefills, key=lambda ports: ports.length, default=None), context)


def _ports(signature: Signature, cache_outputs: Mapping[str, str]) -> Ports:
    rest, outputs = dict(signature.inputs), dict(signature.outputs)
    if dynamic := {name: tensor for name, tensor in rest.items() if -1 in tensor.declared_shape}:
        raise Unrecognized(f"has inputs without a fixed shape: {_listed(dynamic)}")
    caches = {}
    for name, tensor in signature.inputs.items():
        written = outputs.get(paired := cache_outputs.get(name, name))
        if written and written.shape == tensor.shape:
            caches[rest.pop(name)] = outputs.pop(paired)

    def take(*words: str) -> list[Tensor]:
        return [rest.pop(name) for name in list(rest) if any(word in name.lower() for word in words)]

    masks, positions, tokens = take("mask"), take("pos"), take("token", "ids", "embed")
    if rest:
        raise Unrecognized(f"has inputs that are not tokens, positions, masks or caches: {_listed(rest)}")
    fits = len(positions) == len(tokens) == 1 and "int" in positions[0].dtype and bool(caches)
    fits = fits and all(_is_mask(mask, positions[0].size) for mask in masks)
    if not fits or tokens[0].size != positions[0].size * (1 if "int" in tokens[0].dtype else tokens[0].shape[-1]):
        others = {name: tensor for name, tensor in signature.inputs.items() if tensor not in caches}
        raise Unrecognized(
            "needs tokens, one position for each, masks of [..., tokens, context] and caches, "
            f"but has {len(caches)} caches and {_listed(others)}"
        )
    logits = [tensor for name, tensor in outputs.items() if "logit" in name.lower() or len(outputs) == 1]
    is_scores = bool(logits) and "float" in logits[0].dtype and logits[0].shape[-1:] == (logits[0].size,)
    return Ports(signature, tokens[0], positions[0], masks, caches, logits[0] if is_scores else None)


def _is_mask(tensor: Tensor, length: int) -> bool:
    return tensor.shape[-2:-1] == (length,) and tensor.dtype in ("bool", "float32", "float16")


def _layout(ports: Ports) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in ports.signature.inputs.items() if tensor in ports.caches}


def _by_name(tensors: list[Tensor]) -> dict[str, Tensor]:
    return {tensor.name: tensor for tensor in tensors}


def _listed(ports: Mapping[str, Tensor]) -> str:
    named = [f"{name} ({tensor.dtype}{list(tensor.declared_shape)})" for name, tensor in ports.items()]
    more = f" and {len(named) - _NAMED_AT_MOST} more" if len(named) > _NAMED_AT_MOST else ""
    return ", ".join(named[:_NAMED_AT_MOST]) + more or "none"
