"""Takes many passages through a decoder together, one layer at a time.

The caller multiplies by the weights, for all tokens in one product, and so decides which weights each passage sees.
Whatever lies between the layers runs on LiteRT, so nothing here knows how norms or attention are spelled. The prefill
signature does as much as it can. It usually ends with the last cache, and from there the decode signature takes over.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qtool.errors import FileError
from qtool.model import Array, Operator, Tensor
from qtool.runtime.litert import Program
from qtool.runtime.subgraph import extract_subgraph
from qtool.workloads.executor import Calls, Dataflow, LayerwiseExecutor
from qtool.workloads.language.decoder import Decoder
from qtool.workloads.language.products import is_dense, is_lookup
from qtool.workloads.language.tensor_map import map_tensors

# With the largest vocabularies this is 32 tokens, for which reading the head's weights again still costs little.
_LOGITS_AT_ONCE = 1 << 23


class Stage(NamedTuple):
    layers: list[Operator]  # dense layers that read the same tensor, or one lookup
    inputs: Array  # [passages, rows, columns]
    is_head: bool  # its outputs are too many to keep, so it is the last


class Stages:
    """`tokens` is what an `Embedder` makes of [passages, length]. The layers are those of the original model."""

    def __init__(self, decoder: Decoder, tokens: Mapping[str, Array], threads: int) -> None:
        model, signatures = decoder.model, decoder.signatures
        self._model, self._logits, self._sources = model, decoder.logits, decoder.sources
        self._passages, length = next(iter(tokens.values())).shape[:2]
        calls = [
            Calls(ports.graph, list(map(ports.placement, range(0, length, ports.length))), ports.caches)
            for ports in signatures
        ]
        self._flow = flow = Dataflow(calls, map_tensors(decoder.decode, decoder.prefill) if decoder.prefill else {})
        own = [op for op in flow.upstream([decoder.logits], ())[0] if op in self._sources]
        own = [op for op in own if is_dense(op) or is_lookup(op)]
        self._copies = {self._sources[op]: op for op in own}
        self.layers = list(self._copies)
        seeds = {port: tokens[role] for ports in signatures for role, port in ports.tokens.items()}
        given = {op.outputs[0] for op in own}
        self._after_head, read = flow.upstream([decoder.logits], given | seeds.keys())
        if not own or read != set(own[-1].outputs):
            cause = "qtool cannot take this model a layer at a time: its logits do not come from one float dense layer"
            raise FileError(model.path, cause, "Its weights can be quantized without text.")
        self._stages: dict[Tensor | Operator, list[Operator]] = {}
        for op in own:
            self._stages.setdefault(op.operand(0) if is_dense(op) else op, []).append(op)
        inputs = (first.operand(0) for first, *_ in self._stages.values())
        self._executor = LayerwiseExecutor(model, flow, seeds, inputs, threads, given=given)

    def __iter__(self) -> Iterator[Stage]:
        """The caller must `give` each layer's outputs before it asks for the next stage."""
        for number, ops in enumerate(self._stages.values(), 1):
            shape = self._passages, -1, ops[0].operand(1).shape[-1] if is_dense(ops[0]) else 1
            originals, is_head = [self._sources[op] for op in ops], number == len(self._stages)
            yield Stage(originals, np.reshape(self._executor.take(ops[0].operand(0)), shape), is_head)

    def give(self, op: Operator, outputs: Array) -> None:
        self._executor.values[self._copies[op].outputs[0]] = outputs

    def residual(self, op: Operator) -> Array | None:
        """What this layer's output is added to, as [passages, rows, outputs], if that is all that becomes of it."""
        op = self._copies[op]
        output, readers = op.outputs[0], self._flow.graphs[op].consumers()
        while [reader.kind for reader in readers[output]] == ["RESHAPE"]:
            output = readers[output][0].outputs[0]
        for other in readers[output][0].operands if [reader.kind for reader in readers[output]] == ["ADD"] else ():
            values = self._executor.values.get(self._flow.source(other))
            if values is not None and other is not output and other.shape == output.shape:
                return np.reshape(values, (self._passages, -1, op.operand(1).shape[0]))
        return None

    def token_runs(self, count: int) -> list[slice]:
        """So many tokens, in runs whose logits may be in memory at once."""
        size = max(_LOGITS_AT_ONCE // self._logits.size, 1)
        return [slice(start, start + size) for start in range(0, count, size)]

    def logits(self, head_outputs: Array) -> Array:
        """From the head's outputs for any tokens, as [tokens, vocabulary]. Some models cap or scale them."""
        if not self._after_head:
            return head_outputs
        with Program(extract_subgraph(self._model, self._after_head, [self._logits])) as program:
            session, shape = program.session(), self._copies[self.layers[-1]].outputs[0].shape
            return np.array([session.run([row.reshape(shape)])[0].reshape(-1) for row in head_outputs])
