"""Runs a whole decoder on LiteRT, as an application does: a prefill, then one token after another."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np

from qtool.errors import FileError
from qtool.model import Array, Graph, Model, Tensor
from qtool.runtime import RunError
from qtool.runtime.litert import Program, Session
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.ports import IDS, Ports

_MOST_PACKED_BYTES = 3_000_000_000  # twice this and the quantized model fit in 8 GB


def _alone(model: Model, graph: Graph) -> Program:
    """Without the other signatures, whose weights XNNPACK would pack once more."""
    return Program(Model(graph.with_callees(), format=model.format, path=model.path))


def _kernels_for(model: Model) -> str:
    """XNNPACK packs a second copy of the weights. The builtin kernels read a float model's where they lie, and decode
    about as fast, since both wait for memory. Quantized models need the arithmetic that applications get.
    """
    buffers = {tensor.data for tensor in model.tensors() if tensor.data and tensor.dtype == "float32"}
    is_large = sum(buffer.nbytes for buffer in buffers) > _MOST_PACKED_BYTES
    return "builtin" if is_large and not any(tensor.quantization for tensor in model.tensors()) else "default"


def checked_logits(logits: Array, path: str) -> Array:
    """No figure on NaN means anything. Minus infinity only rules a token out."""
    if not np.isfinite(logits.max(axis=-1)).all():
        raise RunError(path, "the logits are NaN or infinite", "Check that the float model works, or export it again.")
    return logits


class Embedder:
    """Turns token ids into what the decoder takes: themselves, or the outputs of the bundle's embedders."""

    def __init__(self, lm: LanguageModel, stack: ExitStack) -> None:
        self._ports, self._lock = lm.decoder.decode.tokens, threading.Lock()
        self._sessions: dict[str, Session] = {}
        for role, model in lm.embedders.items():
            size = self._ports[role].size
            shaped = (g for g in model.entry_graphs() if [t.size for t in g.inputs + g.outputs] == [1, size])
            if (graph := next(shaped, None)) is None:
                cause = f"its {role} has no signature that turns one token into {size} numbers"
                raise FileError(lm.path, cause, "Export the model again.")
            self._sessions[role] = stack.enter_context(_alone(model, graph)).session()

    def __call__(self, ids: Array) -> dict[str, Array]:
        """For each of `Ports.tokens`. Embeddings have one more axis than `ids`."""
        return {role: ids if role == IDS else self._embeddings(role, ids) for role in self._ports}

    def _embeddings(self, role: str, ids: Array) -> Array:
        session, rows = self._sessions[role], np.empty((ids.size, self._ports[role].size), np.float32)
        with self._lock:
            for row, token in zip(rows, ids.flat, strict=True):
                row[:] = session.run([np.full(session.graph.inputs[0].shape, token)])[0].reshape(-1)
        return rows.reshape(*ids.shape, -1)


class Engine:
    """The files of one model. Each thread opens a `Conversation` of its own."""

    def __init__(self, lm: LanguageModel, stack: ExitStack) -> None:
        self.path, self.decoder, self.embed = lm.path, lm.decoder, Embedder(lm, stack)
        self._kernels = _kernels_for(lm.model)
        self._programs = {
            ports.graph: stack.enter_context(_alone(lm.model, ports.graph)) for ports in self.decoder.signatures
        }

    def session(self, ports: Ports) -> Session:
        return self._programs[ports.graph].session(kernels=self._kernels)

    def prompt_length(self, passage: Array) -> int:
        """The tokens of a passage that are prefilled, and so get no logits."""
        chunk = self.decoder.chunk
        return chunk if self.decoder.prefill and chunk + 1 < len(passage) else 0


class Conversation:
    def __init__(self, engine: Engine) -> None:
        self.engine, self._decoder = engine, engine.decoder
        self._open: Session | None = None
        self._caches: dict[str, Array] = {}
        self._position = 0
        self.step_seconds: list[float] = []  # for each token that was decoded

    def score(self, passage: Array) -> Iterator[Array]:
        """The logits after each token that follows the prompt, but for the last."""
        self._restart()
        if start := self.engine.prompt_length(passage):
            assert self._decoder.prefill is not None
            self._call(self._decoder.prefill, passage[:start])
        return (self._step(token) for token in passage[start:-1])

    def write(self, prompt: Array, count: int, choose: Callable[[Array], int]) -> list[int]:
        """So many more tokens. `choose` picks each from the logits."""
        self._restart()
        for token in prompt[:-1]:
            self._step(token)
        tokens = [int(prompt[-1])]
        for _ in range(count):
            tokens.append(choose(self._step(tokens[-1])))
        return tokens[1:]

    def _restart(self) -> None:
        self._caches, self._position = {}, 0

    def _step(self, token: int) -> Array:
        session = self._session(self._decoder.decode)
        start = time.perf_counter()
        self._call(self._decoder.decode, np.array([token]))
        self.step_seconds.append(time.perf_counter() - start)
        return checked_logits(session.read(self._decoder.logits).astype(np.float32).reshape(-1), self.engine.path)

    def _session(self, ports: Ports) -> Session:
        """One at a time, since XNNPACK packs a copy of the weights for each."""
        if not (self._open and self._open.graph is ports.graph):
            self._open = None
            self._open = self.engine.session(ports)
        return self._open

    def _call(self, ports: Ports, ids: Array) -> None:
        names: dict[Tensor, str] = {tensor: name for name, tensor in ports.signature.inputs.items()}
        feeds = ports.placement(self._position)
        for role, values in self.engine.embed(ids).items():
            feeds[ports.tokens[role]] = values.reshape(ports.tokens[role].shape)
        for cache in ports.caches:
            feeds[cache] = self._caches[names[cache]] if self._position else np.zeros(cache.shape, cache.dtype)
        session = self._session(ports)
        session.invoke([feeds[tensor] for tensor in ports.graph.inputs])
        for cache, written in zip(ports.caches, session.views(list(ports.caches.values())), strict=True):
            np.copyto(self._caches.setdefault(names[cache], feeds[cache]), written)
        self._position += len(ids)
