"""Measures a decoder's logits against those of the float model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from statistics import median

import numpy as np

from qtool.evaluation.evaluator import Score
from qtool.evaluation.output_error import OutputError, OutputReport
from qtool.evaluation.tasks.language import Language
from qtool.evaluation.tasks.task import TaskOptions
from qtool.model import Array, Graph, Tensor
from qtool.progress import Progress, no_progress
from qtool.workloads.language.decoder import Decoder
from qtool.workloads.language.decoding import Conversation, Embedder, Engine, checked_logits
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.products import float_outputs, head_outputs
from qtool.workloads.language.stages import Stages

_TIMED_TOKENS = 16


class Scorer:
    def __init__(self, decoder: Decoder) -> None:
        graph = Graph("logits", [], [Tensor("logits", (decoder.vocabulary,))], [])
        self.task, self._error = Language(graph, TaskOptions("language")), OutputError(graph)

    def update(self, pairs: Iterable[tuple[Array, ...]], next_tokens: Array) -> None:
        """Takes one passage: the float and the quantized model's logits for each token."""
        for (wanted, got), token in zip(pairs, next_tokens, strict=True):
            self.task.update([wanted], [got], token)
            self._error.update([wanted], [got])

    def output(self) -> OutputReport:
        """The logits, as an entry of a report's `outputs`."""
        return self._error.result()["outputs"][0]

    def score(self) -> Score:
        """Each token counts as a sample."""
        whole = self._error.errors[0]
        return Score(self._error.errors, [], np.divide(whole.noises, sum(whole.signals) or 1), self.task)


def embedded(lm: LanguageModel, passages: Array) -> dict[str, Array]:
    """The passages as the decoder takes them."""
    with ExitStack() as stack:
        return Embedder(lm, stack)(passages)


class Reference:
    """The float model's logits for a few passages, found a layer at a time so that it is never in memory whole."""

    def __init__(self, lm: LanguageModel, passages: Array, threads: int, progress: Progress = no_progress) -> None:
        self.passages, self._path = passages, lm.path
        self._stages = stages = Stages(lm.decoder, embedded(lm, passages), threads)
        for stage in stages:
            progress("Running the float model", stages.layers.index(stage.layers[0]), len(stages.layers))
            for op in () if stage.is_head else stage.layers:
                stages.give(op, float_outputs(op, stage.inputs, threads))
        self._last_hidden = stage.inputs

    def logits(self, passage: int, tokens: slice) -> Iterator[Array]:
        """After each of these tokens of a passage, given by its number."""
        hidden, stages = self._last_hidden[passage, tokens], self._stages
        for run in stages.token_runs(len(hidden)):
            yield from checked_logits(stages.logits(head_outputs(stages.layers[-1], hidden[run])), self._path)


def score(lm: LanguageModel, reference: Reference, progress: Progress) -> Score:
    scorer = Scorer(lm.decoder)
    with ExitStack() as stack:
        conversation = Conversation(engine := Engine(lm, stack))
        for done, passage in enumerate(reference.passages):
            progress("Measuring", done, len(reference.passages))
            start = engine.prompt_length(passage)
            wanted = reference.logits(done, slice(start, -1))
            scorer.update(zip(wanted, conversation.score(passage), strict=True), passage[start + 1 :])
    return scorer.score()


def time_a_step(lm: LanguageModel) -> float:
    """In milliseconds. It needs no text, and shows that the model runs."""
    decoder = lm.decoder
    with ExitStack() as stack:
        conversation = Conversation(Engine(lm, stack))
        list(conversation.score(np.arange(min(decoder.chunk + _TIMED_TOKENS, decoder.context)) % decoder.vocabulary))
    return step_milliseconds(conversation)


def step_milliseconds(conversation: Conversation) -> float:
    return round(1e3 * median(conversation.step_seconds), 3)
