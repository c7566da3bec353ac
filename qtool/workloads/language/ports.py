"""What each port of a decoder's signature means, and what to feed it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Graph, Signature, Tensor

# Where the values for each token come from: its id, or the model of the bundle that has this role.
IDS, EMBEDDER, PER_LAYER_EMBEDDER = "ids", "embedder", "per_layer_embedder"

# The whole name must match, since `image_mask` or `token_type_ids` mean something else.
_NAMES = {
    IDS: r"(input_)?(tokens?|ids|token_ids)",
    EMBEDDER: r"(inputs?_)?(embeddings?|embeds)",
    PER_LAYER_EMBEDDER: r"per_layer_embeddings",
    "positions": r"(input_|cache_)?(pos|positions?|position_ids)",
    "mask": r"((attention|attn|causal|global)_)?mask(_global)?",
    "local mask": r"(local|sliding)_mask|mask_(local|sliding)",
    "span": r"param_tensor",
    "start": r"time_step",
    "validity": r"valid_mask",
}
_SPAN_SIZE = 7
_NAMED_AT_MOST = 6
_MASKED = -1e30


class Unrecognized(Exception):
    """Says which ports stand in the way."""


class StateLayout(NamedTuple):
    """What a bundle's executor metadata says."""

    cache_outputs: Mapping[str, str] = {}  # by the name of each cache's input, where the two names differ
    window: int = 0  # the tokens that a sliding layer attends to; 0 if it is not known


class Mask(NamedTuple):
    """Position p lives in slot p of a cache, or in p modulo its slots if it is a ring."""

    tensor: Tensor
    is_local: bool
    window: float
    is_appended: bool  # its columns are the cache before the call, and then the call's own tokens

    def at(self, positions: Array) -> Array:
        width, dtype = self.tensor.shape[-1], self.tensor.dtype
        slots, newest = (width - len(positions), positions[0] - 1) if self.is_appended else (width, positions[-1])
        held = np.concatenate([newest - (newest - np.arange(slots)) % slots, positions])[:width]
        ages = positions[:, None] - held
        visible = (held >= 0) & (ages >= 0) & (ages < self.window)
        if dtype != "bool":
            visible = np.where(visible, 0, max(_MASKED, float(np.finfo(dtype).min))).astype(dtype)
        return np.ascontiguousarray(np.broadcast_to(visible, self.tensor.shape))


class Ports(NamedTuple):
    """Of one signature."""

    signature: Signature
    length: int  # the tokens of one call
    tokens: dict[str, Tensor]  # by where their values come from
    places: dict[Tensor, str]  # the inputs that say where the tokens stand, with the meaning of each
    masks: dict[str, Mask]
    caches: dict[Tensor, Tensor]  # each input, and the output that it is fed from
    logits: Tensor | None

    @property
    def graph(self) -> Graph:
        return self.signature.graph

    @property
    def cache_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tensor.shape for name, tensor in self.signature.inputs.items() if tensor in self.caches}

    def placement(self, start: int) -> dict[Tensor, Array]:
        """The positions and masks of a call whose first token is at `start`."""
        end = start + self.length
        positions = np.arange(start, end)
        values = {
            "positions": positions,
            "span": np.pad([start, end, end], (0, _SPAN_SIZE - 3)),
            "start": np.array(start),
            "validity": np.ones(self.length),
        }
        feeds = {port: values[meaning].astype(port.dtype).reshape(port.shape) for port, meaning in self.places.items()}
        return feeds | {mask.tensor: mask.at(positions) for mask in self.masks.values()}


def meaning_of(name: str) -> str | None:
    return next((meaning for meaning, pattern in _NAMES.items() if re.fullmatch(pattern, name.lower())), None)


def paired_caches(signature: Signature, layout: StateLayout) -> dict[Tensor, Tensor]:
    pairs = ((t, signature.outputs.get(layout.cache_outputs.get(name, name))) for name, t in signature.inputs.items())
    return {cache: written for cache, written in pairs if written and len(written.shape) == len(cache.shape)}


def read_ports(signature: Signature, layout: StateLayout, decode: Ports | None = None) -> Ports:
    """A prefill's masks are understood by how their width differs from those of `decode`."""
    caches = {cache: out for cache, out in paired_caches(signature, layout).items() if out.shape == cache.shape}
    rest = {name: tensor for name, tensor in signature.inputs.items() if tensor not in caches}
    if unknown := {name: tensor for name, tensor in rest.items() if not meaning_of(name)}:
        raise Unrecognized(f"has inputs that are not tokens, positions, masks or caches: {listed(unknown)}")
    meanings = {tensor: str(meaning_of(name)) for name, tensor in rest.items()}
    tokens = {meaning: t for t, meaning in meanings.items() if meaning in (IDS, EMBEDDER, PER_LAYER_EMBEDDER)}
    length = next((tensor.size for tensor, meaning in meanings.items() if meaning == "positions"), 0)
    if not (length and caches and tokens.keys() & {IDS, EMBEDDER}) or len(set(meanings.values())) < len(meanings):
        raise Unrecognized(f"needs tokens, their positions and caches, but has {len(caches)} caches and {listed(rest)}")
    if odd := {name: tensor for name, tensor in rest.items() if not _suits(tensor, meanings[tensor], length)}:
        raise Unrecognized(f"has inputs whose type or shape is not the usual for {length} tokens: {listed(odd)}")
    masks = {}
    for name, tensor in rest.items():
        if meanings[tensor].endswith("mask"):
            slots = decode.masks[name].tensor.shape[-1] if decode and name in decode.masks else tensor.shape[-1]
            if tensor.shape[-1] not in (slots, slots + length):
                raise Unrecognized(f"has a mask that does not suit a cache of {slots}: {listed({name: tensor})}")
            is_local = meanings[tensor] == "local mask"
            masks[name] = Mask(tensor, is_local, (is_local and layout.window) or math.inf, tensor.shape[-1] > slots)
    places = {t: meaning for t, meaning in meanings.items() if meaning not in tokens and not meaning.endswith("mask")}
    outputs = {name: tensor for name, tensor in signature.outputs.items() if tensor not in caches.values()}
    logits = [tensor for name, tensor in outputs.items() if "logit" in name.lower() or len(outputs) == 1]
    is_scores = bool(logits) and "float" in logits[0].dtype and logits[0].shape[-1:] == (logits[0].size,)
    return Ports(signature, length, tokens, places, masks, caches, logits[0] if is_scores else None)


def _suits(tensor: Tensor, meaning: str, length: int) -> bool:
    if meaning.endswith("mask"):
        return tensor.shape[-2:-1] == (length,) and tensor.dtype in ("bool", "float32", "float16")
    if meaning in (EMBEDDER, PER_LAYER_EMBEDDER):
        return "float" in tensor.dtype and (tensor.shape[:2] == (1, length) or tensor.shape[:-1] == (length,))
    size = {"span": _SPAN_SIZE, "start": 1}.get(meaning, length)
    return tensor.size == size and ("bool" if meaning == "validity" else "int") in tensor.dtype


def listed(ports: Mapping[str, Tensor]) -> str:
    named = [f"{name} ({tensor.dtype}{list(tensor.declared_shape)})" for name, tensor in ports.items()]
    more = f" and {len(named) - _NAMED_AT_MOST} more" if len(named) > _NAMED_AT_MOST else ""
    return ", ".join(named[:_NAMED_AT_MOST]) + more or "none"
