"""Measures a decoder's logits against those of the float model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from statistics import median

from qtool.evaluation.goals import goal_figures
from qtool.evaluation.output_error import OutputError, OutputReport
from qtool.evaluation.tasks.language import Language
from qtool.evaluation.tasks.task import TaskOptions
from qtool.model import Array, Graph, Tensor
from qtool.progress import Progress
from qtool.workloads.language.decoder import Decoder
from qtool.workloads.language.decoding import Conversation, Embedder, checked_logits
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.products import float_outputs, head_outputs
from qtool.workloads.language.stages import Stages


class Scores:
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

    @property
    def tokens(self) -> int:
        return len(self.task.records)

    @property
    def sqnr_db(self) -> float:
        return float(self.output()["sqnr_db"])

    @property
    def figures(self) -> dict[str, float]:
        """All that a goal can name."""
        return goal_figures(self.task, self.sqnr_db)


def embedded(lm: LanguageModel, passages: Array) -> dict[str, Array]:
    """The passages as the decoder takes them."""
    with ExitStack() as stack:
        return Embedder(lm, stack)(passages)


class Reference:
    """The float model's logits for a few passages, found a layer at a time so that it is never in memory whole."""

    def __init__(self, lm: LanguageModel, passages: Array, threads: int) -> None:
        self.passages, self._path = passages, lm.path
        self._stages = Stages(lm.decoder, embedded(lm, passages), threads)
        for stage in self._stages:
            for op in () if stage.is_head else stage.layers:
                self._stages.give(op, float_outputs(op, stage.inputs, threads))
        self._last_hidden = stage.inputs

    def __iter__(self) -> Iterator[Array]:
        for hidden in self._last_hidden:
            yield checked_logits(self._stages.logits(head_outputs(self._stages.layers[-1], hidden)), self._path)


def score(conversation: Conversation, reference: Reference, progress: Progress) -> Scores:
    scores, engine = Scores(conversation.engine.decoder), conversation.engine
    for done, (passage, logits) in enumerate(zip(reference.passages, reference, strict=True)):
        progress("Measuring", done, len(reference.passages))
        start = engine.prompt_length(passage)
        scores.update(zip(logits[start:-1], conversation.score(passage), strict=True), passage[start + 1 :])
    return scores


def step_milliseconds(conversation: Conversation) -> float:
    return round(1e3 * median(conversation.step_seconds), 3)
