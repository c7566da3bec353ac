"""Models that predict the next token."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.tasks.task import Figure, Task
from qtool.model import Array

# No float32 probability is lower, and the figures of a model that returns NaN stay JSON numbers.
_LOWEST_LOG = -100.0


class Tokens(NamedTuple):
    """Sums over the predictions of one sample."""

    rows: int
    divergence: float
    agreeing: int
    surprise: float | None  # minus the log-probability of the true next tokens, where those are known


class Language(Task):
    """Judges the logits alone. A cache is no answer, and can be far off in places that nothing reads."""

    # Rounding int4 to nearest gives a small model about 0.4, which users report as unusable.
    figures: ClassVar = {
        "kl": Figure("nats", higher_is_better=False, poor=0.3, ignores_labels=True, order=2),
        "perplexity": Figure(higher_is_better=False, needs_labels=True, order=2),
        "agreement": Figure("%", whole=100),
    }
    has_classes = True

    def choose_outputs(self) -> Sequence[int]:
        outputs = self.graph.outputs
        fed = {tensor.shape for tensor in self.graph.inputs}
        scores = [at for at in self.answers if outputs[at].shape[-1:] > (1,) and outputs[at].shape not in fed]
        if not scores:
            raise self.misfit("an output with a logit for each token of the vocabulary")
        self.answers = [max(scores, key=lambda at: ("logit" in outputs[at].name.lower(), outputs[at].shape[-1]))]
        return self.answers

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Tokens:
        wanted, got = (log_probabilities(outputs[self.answers[0]]) for outputs in (reference, actual))
        surprise = None if truth is None else -float(got[np.arange(len(got)), np.reshape(truth, -1)].sum())
        return Tokens(len(got), divergence(wanted, got), int((wanted.argmax(1) == got.argmax(1)).sum()), surprise)

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        rows = sum(record.rows for record in records)
        figures = {"kl": round(sum(record.divergence for record in records) / rows, 5) + 0.0}
        if all(record.surprise is not None for record in records):
            figures["perplexity"] = round(math.exp(sum(record.surprise for record in records) / rows), 3)
        return figures | {"agreement": percent(sum(record.agreeing for record in records), rows)}

    def float_result(self) -> dict[str, float] | None:
        """Only the perplexity is measured against the text."""
        figures = super().float_result()
        return figures and {"perplexity": figures["perplexity"]}

    def is_broken(self) -> bool:
        """It gives the float model's tokens under half of their probability, as a geometric mean.

        The agreement would not do: where many tokens are about as likely, the least noise changes the first.
        """
        return self.result().get("kl", 0) > math.log(2)

    def estimate_loss(self, records: Sequence[Any]) -> float:
        """The root of the divergence bounds the probability that has moved to other tokens (Pinsker)."""
        return math.sqrt(sum(record.divergence for record in records) / sum(record.rows for record in records)) / 2


def log_probabilities(logits: Array) -> Array:
    """As [rows, vocabulary]."""
    with np.errstate(all="ignore"):
        rows = logits.reshape(-1, logits.shape[-1]).astype(np.float32)
        rows -= rows.max(axis=1, keepdims=True)
        rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    return np.asarray(np.fmax(rows, _LOWEST_LOG))


def divergence(wanted: Array, got: Array) -> float:
    """Kullback and Leibler's, in nats, from log-probabilities and summed over their rows."""
    return max(float((np.exp(wanted) * (wanted - got)).sum(dtype=np.float64)), 0.0)
