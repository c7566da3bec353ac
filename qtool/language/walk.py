"""Takes many passages through a decoder together, one layer at a time.

The caller multiplies by the weights, for all tokens in one product, and so decides which weights each passage sees.
Whatever lies between the layers runs on LiteRT, so nothing here knows how norms or attention are spelled. The prefill
signature does as much as it can. It usually ends with the last cache, and from there the decode signature takes over.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qtool.errors import FileError
from qtool.language.ports import Decoder, Ports
from qtool.language.products import is_dense, is_lookup
from qtool.language.twins import find_twins
from qtool.model import Array, Model, Operator, Tensor
from qtool.runtime.excerpt import excerpt
from qtool.runtime.litert import Program
from qtool.workers import share_out


class Stage(NamedTuple):
    layers: list[Operator]  # dense layers that read the same tensor, or one lookup
    inputs: Array  # [passages, rows, columns]
    is_head: bool  # its outputs are too many to keep, so the walk ends with it


class Walk:
    """`tokens` is [passages, length], with one more axis if the decoder takes embeddings."""

    def __init__(self, model: Model, decoder: Decoder, tokens: Array, threads: int) -> None:
        self._model, self._decoder, self._threads = model, decoder, threads
        self._passages, self._length = tokens.shape[:2]
        signatures = [ports for ports in (decoder.prefill, decoder.decode) if ports]
        self._twins = find_twins(decoder.decode, decoder.prefill) if decoder.prefill else {}
        self._ports = {op: ports for ports in signatures for op in ports.graph.operators}
        self._producers = {tensor: op for op in self._ports for tensor in op.outputs}
        self._fed_from = {cache: written for ports in signatures for cache, written in ports.caches.items()}
        self._values = {ports.tokens: tokens for ports in signatures}  # each with the passages along its first axis
        needed = self._upstream([decoder.logits], through_layers=True)[0]
        self._pending = [op for op in self._ports if op in needed and (is_dense(op) or is_lookup(op))]
        self.layers = list(self._pending)
        if not self.layers or self._upstream([decoder.logits])[1] != set(self.layers[-1].outputs):
            raise self._failure("its logits do not come from one dense layer with float weights")

    def stages(self) -> Iterator[Stage]:
        """The caller must `give` each layer's outputs before it asks for the next stage."""
        while self._pending:
            source = self._pending[0].operand(0)
            stage = [op for op in self._pending if op.operand(0) is source and is_dense(op)] or self._pending[:1]
            inputs = self._compute(source)
            self._pending = [op for op in self._pending if op not in stage]
            self._keep_only(self._upstream(op.operand(0) for op in self._pending)[1] | self._addends(stage))
            columns = stage[0].operand(1).shape[-1] if is_dense(stage[0]) else 1
            yield Stage(stage, inputs.reshape(self._passages, -1, columns), not self._pending)

    def give(self, op: Operator, outputs: Array) -> None:
        self._values[op.outputs[0]] = outputs

    def residual(self, op: Operator) -> Array | None:
        """What this layer's output is added to, as [passages, rows, outputs], if that is all that becomes of it."""
        known = [self._values[tensor] for tensor in self._addends([op]) if tensor in self._values]
        return known[0].reshape(self._passages, -1, op.operand(1).shape[0]) if known else None

    def logits(self, head_outputs: Array) -> Array:
        """From the head's outputs for any tokens, as [tokens, vocabulary]. Some models cap or scale them."""
        head, logits = self.layers[-1].outputs[0], self._decoder.logits
        if head is logits:
            return head_outputs
        with Program(excerpt(self._model, self._ordered(self._upstream([logits])[0]), [logits])) as program:
            session = program.session()
            return np.array([session.run([row.reshape(head.shape)])[0].reshape(-1) for row in head_outputs])

    def _addends(self, stage: Sequence[Operator]) -> set[Tensor]:
        found = set()
        for op in stage:
            output, readers = op.outputs[0], self._ports[op].graph.consumers()
            while len(readers[output]) == 1 and readers[output][0].kind == "RESHAPE":
                output = readers[output][0].outputs[0]
            if [reader.kind for reader in readers[output]] == ["ADD"]:
                others = (tensor for tensor in readers[output][0].operands if tensor is not output)
                found |= {self._twins.get(tensor, tensor) for tensor in others if tensor.shape == output.shape}
        return found

    def _upstream(self, tensors: Iterable[Tensor], through_layers: bool = False) -> tuple[set[Operator], set[Tensor]]:
        """The operators that must run to give these tensors, and the known tensors or layers' outputs they read."""
        operators, sources, seen, todo = set(), set(), set(), list(tensors)
        while todo:
            tensor = todo.pop()
            if (tensor := self._twins.get(tensor, tensor)) in seen:
                continue
            seen.add(tensor)
            op = self._producers.get(tensor)
            if tensor in self._values or (op and not through_layers and (is_dense(op) or is_lookup(op))):
                sources.add(tensor)
            elif op:
                operators.add(op)
                todo += op.operands
            elif tensor in self._fed_from:
                todo.append(self._fed_from[tensor])
        return operators, sources

    def _ordered(self, operators: set[Operator]) -> list[Operator]:
        return [op for op in self._ports if op in operators]

    def _keep_only(self, tensors: set[Tensor]) -> None:
        self._values = {tensor: values for tensor, values in self._values.items() if tensor in tensors}

    def _compute(self, wanted: Tensor) -> Array:
        wanted = self._twins.get(wanted, wanted)
        operators, sources = self._upstream([wanted])
        if not sources <= self._values.keys():
            raise self._failure(f"{wanted.name} depends on a later layer through a cache")
        ordered = self._ordered(operators)
        later = self._read_later(operators)
        for ports in (self._decoder.prefill, self._decoder.decode):
            if ports and (own := [op for op in ordered if self._ports[op] is ports]):
                handed_on = {self._twins.get(t) for op in ordered if self._ports[op] is not ports for t in op.operands}
                kept = [t for op in own for t in op.outputs if t is wanted or t in later or t in handed_on]
                self._run(ports, own, kept)
        return self._values[wanted]

    def _read_later(self, operators: set[Operator]) -> set[Tensor]:
        """The results of `operators` that other layers need too, such as the residual stream.

        What follows from a cache, a mask or the positions alone is large or cheap, so it is computed again instead.
        """
        inputs = [op.operand(0) for op in self._pending]
        others = self._upstream(inputs)[0] - operators
        read = {self._twins.get(tensor, tensor) for tensor in (*inputs, *(t for op in others for t in op.operands))}
        from_layers, from_caches = set(self._values), set(self._fed_from)
        for op in self._ordered(operators):
            for group in (from_layers, from_caches):
                if any(self._twins.get(tensor, tensor) in group for tensor in op.operands):
                    group.update(op.outputs)
        return read & from_layers - from_caches

    def _run(self, ports: Ports, operators: list[Operator], kept: list[Tensor]) -> None:
        caches = {t: ports.caches[t] for op in operators for t in op.operands if t in ports.caches}
        part = excerpt(self._model, operators, list(dict.fromkeys([*kept, *caches.values()])))
        inputs, steps = part.graphs[0].inputs, self._length // ports.length
        placements = [ports.placement(step * ports.length) for step in range(steps)]
        known = {
            tensor: self._values[twin].reshape(self._passages, steps, *tensor.shape)
            for tensor in inputs
            if (twin := self._twins.get(tensor, tensor)) in self._values
        }
        results = {tensor: np.empty((self._passages, steps, *tensor.shape), tensor.dtype) for tensor in kept}

        def work(passages: Iterator[int]) -> None:
            session = program.session()
            for passage in passages:
                feeds = {cache: np.zeros(cache.shape, cache.dtype) for cache in caches}
                for step in range(steps):
                    feeds |= placements[step] | {tensor: values[passage, step] for tensor, values in known.items()}
                    session.invoke([feeds[tensor] for tensor in inputs])
                    for cache, written in caches.items():
                        np.copyto(feeds[cache], session.views([written])[0])
                    for tensor, values in results.items():
                        values[passage, step] = session.views([tensor])[0]

        with Program(part) as program:
            share_out(work, range(self._passages), self._threads)
        self._values |= results

    def _failure(self, cause: str) -> FileError:
        remedy = "Its weights can be quantized without text."
        return FileError(self._model.path, f"qtool cannot take this model a layer at a time: {cause}", remedy)
