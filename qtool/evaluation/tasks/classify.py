"""Classifiers: how often the two models agree, how often each is right, and whether the difference is noise."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypedDict

import numpy as np

from qtool.errors import FileError, UsageError
from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.postprocessing import APPLIED, last_step, sigmoid
from qtool.evaluation.tasks.task import Answer, Check, Figure, Task, kappa
from qtool.model import Array, Model, Tensor
from qtool.transforms.masked_outputs import SHALLOWEST_MASK

if TYPE_CHECKING:
    from qtool.data import SampleSet
    from qtool.evaluation.tasks.truth import Labels

_Z_95 = 1.959964
_POOR_AGREEMENT = 90
_FEWEST_RARE, _KEPT_RARE = 5, 50  # fewer answers could all be close calls
_RARE_SHARE = 0.2  # losing half of more answers is a poor agreement anyway
# An int8 softmax hides what is below this, so all models are read with it as their lowest probability.
_LEAST_PROBABILITY = 1 / 256
# Decisions count as close within this share of the median margin. Narrower is less biased, and noisier.
_CLOSE_SHARE = 0.15
_RIVALS = 5  # the best classes, whose logits show the noise
_SHOWN_PROBABILITY = 0.1  # below it, an int8 softmax's own rounding is a part of that noise


def paired_interval(lost: int, gained: int, count: int) -> tuple[float, float]:
    """The 95% interval of (lost - gained) / count, for samples that only one of the two models gets right.

    This is Agresti and Min's interval (2005). Half a sample in each of the four cells keeps it from
    collapsing to a point when few or no samples differ.
    """
    total, difference = count + 2, lost - gained
    margin = _Z_95 * math.sqrt(lost + gained + 1 - difference**2 / total)
    return max((difference - margin) / total, -1.0), min((difference + margin) / total, 1.0)


class Decisions(NamedTuple):
    """Of one output, for each row of a sample."""

    before: Array  # the float model's class
    after: Array  # -1 where the scores are not numbers
    margins: Array  # in each model, by how many logits the float model's class leads
    noise: Array  # the weighted squares of the changes in the gaps between the best classes, and those weights


class Record(NamedTuple):
    heads: list[Decisions]  # labels are for the first
    truth: Array | None = None
    among_five: Array | None = None


class Accuracy(TypedDict):
    output: str
    float_top1: float
    top1: float
    drop: float
    drop_interval: list[float]
    significant: bool
    lost: int
    gained: int


class Classify(Task):
    """Scores the first output that holds a score for each class; failing that, one score or the class itself.

    Other outputs that hold probabilities are further heads, and the agreement is that of the worst.
    """

    figures: ClassVar = {
        "agreement": Figure("%", poor=_POOR_AGREEMENT, ignores_labels=True, whole=100),
        "top1": Figure("%", needs_labels=True, whole=100),
        "top5": Figure("%", needs_labels=True, whole=100),
    }
    has_classes = True
    least_db = 10.0  # applications hold the scores to thresholds, which an error of a third does not survive

    def choose_outputs(self) -> Sequence[int]:
        graph = self.graph
        shape = graph.inputs[0].shape if graph.inputs else ()
        has_batch = len(shape) > 1 and any(tensor.shape[:1] == shape[:1] for tensor in graph.outputs)
        # They differ where --input-shape has set a dynamic batch.
        self._stored_batch, self._batch = (shape[0], self.input_shapes[0][0]) if has_batch else (1, 1)
        outputs = {position: graph.outputs[position] for position in self.answers}
        whole = [position for position, tensor in outputs.items() if self._width(tensor) in (1, *tensor.shape)]
        self._whole = whole  # the others have scores for each step or token
        self._position = min(whole, key=lambda position: self._width(outputs[position]) == 1, default=self.answers[0])
        self._output = outputs[self._position]
        applied = {at: APPLIED.get(last_step(graph, outputs[at]) or "") for at in whole} | self.postprocessing.functions
        self._heads = [self._position, *(at for at in whole if at != self._position and applied[at])]
        # Where each class has a sigmoid of its own, the best class is only a part of the answer.
        return [at for at in self._heads if applied.get(at) != "sigmoid" or self._width(outputs[at]) == 1]

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Record:
        heads = [self._decide(at, reference, actual) for at in self._heads]
        if truth is None:
            return Record(heads)
        got = self._rows(actual, self._position).astype(float)
        among_five = (np.argsort(-got, axis=1, kind="stable")[:, :5] == truth[:, None]).any(1) & (heads[0].after >= 0)
        return Record(heads, truth, among_five if got.shape[1] > 1 else heads[0].after == truth)

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        heads = _heads(records)
        figures = {"agreement": min(_share(head.before == head.after) for head in heads)}
        if records[0].truth is not None:
            among_five = np.concatenate([record.among_five for record in records])
            figures |= {"top1": _share(heads[0].after == _truth(records)), "top5": _share(among_five)}
        return figures

    def estimate_loss(self, records: Sequence[Any]) -> float:
        """The expected share of changed decisions: how many of the float model's margins lie within the noise.

        Few samples are close calls, but every one shows the noise, and margins are known from more samples than were
        judged. So the two are estimated apart. On eight quantized models, 16 judged samples and 100 margins gave
        the counted share to within a third, four times in five.
        """
        losses = []
        for head, known in zip(_heads(records), _heads(self.options.float_records or self.records), strict=True):
            margins = known.margins[:, 0]
            # Errors that strike only a few samples are not noise. What they did change counts, at half for its luck.
            before, after = sigmoid(head.margins.T / _close(margins))
            losses += [expected_changes(margins, head), float(np.abs(before - after).mean()) / 2]
        return max(losses)

    def records_for_loss(self, float_outputs: Iterable[Outputs]) -> list[Any]:
        alike = itertools.groupby(float_outputs, lambda outputs: [values.shape for values in outputs])
        stacks = ([np.stack(values) for values in zip(*samples, strict=True)] for _, samples in alike)
        return [self.measure(each, each, None) for each in stacks]

    def answer(self, outputs: Outputs, reference: Outputs) -> Answer:
        chosen = int(self._decide(self._position, reference, outputs).after[0])
        score = float(self._rows(outputs, self._position)[0].max())
        return Answer(f"class {chosen}, score {score:.3g}", choice=(chosen, score))

    @property
    def class_count(self) -> int:
        return max(self._width(self._output), 2)

    def accuracy(self) -> Accuracy:
        """Against the labels. Figures are in percent, and drops in percentage points."""
        head, truth = _heads(self.records)[0], _truth(self.records)
        was_right, is_right = head.before == truth, head.after == truth
        lost, gained = int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum())
        low, high = paired_interval(lost, gained, len(truth))
        return {
            "output": self._output.name,
            "float_top1": _share(was_right),
            "top1": _share(is_right),
            "drop": percent(lost - gained, len(truth)),
            "drop_interval": [percent(low, 1), percent(high, 1)],
            "significant": low > 0 or high < 0,
            "lost": lost,
            "gained": gained,
        }

    def checks(self) -> list[Check]:
        return [*super().checks(), *self._rare_classes(), *self._other_heads()]

    def _rare_classes(self) -> list[Check]:
        """Where one class has nearly all samples, a model that has lost the others still agrees."""
        found = []
        for head in _heads(self.records):
            classes, counts = np.unique(head.before, return_counts=True)
            is_rare = head.before != classes[counts.argmax()]
            if _FEWEST_RARE <= is_rare.sum() < _RARE_SHARE * is_rare.size:
                kept = _share((head.before == head.after)[is_rare])
                message = (
                    f"Of the {is_rare.sum()} answers other than class {classes[counts.argmax()]}, {kept:.0f}% stay"
                )
                found.append(Check("rare-classes", kept, _KEPT_RARE, f"{message}; the minimum is {_KEPT_RARE}%."))
        return sorted(found, key=lambda check: check.value)[:1]

    def _other_heads(self) -> list[Check]:
        """Labels are for the first head alone, so a goal on them would not see the others."""
        if not self.float_records or len(self._heads) == 1:
            return []
        worst, limit = min(_share(head.before == head.after) for head in _heads(self.records)[1:]), _POOR_AGREEMENT
        message = f"A head without labels has an agreement of {worst:g}; the minimum is {limit:g}."
        return [Check("other-heads", worst, limit, message)]

    def silence(self) -> str | None:
        return self._one_class([at for at in self._heads if self._width(self.graph.outputs[at]) == 1])

    def doubt(self) -> str | None:
        chosen = _heads(self.records)[0].before
        if self.float_records and _is_at_chance(chosen, truth := _truth(self.records)):
            return (
                f"Even the float model gets only {(chosen == truth).mean():.1%} of the labels right, which chance "
                "explains. Check that they count from 0, are in the order of the samples, and allow for any background."
            )
        return None if self.silence() else self._one_class(self._heads)

    def _one_class(self, positions: Sequence[int]) -> str | None:
        for at, head in zip(self._heads, _heads(self.records), strict=True):
            if at in positions and not np.ptp(head.before):
                return (
                    f"The float model's output {self.graph.outputs[at].name} gives class {head.before[0]} for every "
                    "sample, so a model that always does would agree. Add samples of other classes."
                )
        return None

    def read_labels(self, labels: Any, model: Model, sets: Sequence[SampleSet]) -> Labels:
        from qtool.data.labels import read_labels
        from qtool.evaluation.tasks.truth import Labels

        if not self._whole:
            raise UsageError(
                "--labels needs a model with an output that holds one score for each class. "
                "For boxes or masks, add --task detect or --task segment."
            )
        source, classes = labels if isinstance(labels, str | os.PathLike) else "<labels>", self.class_count
        truth = read_labels(labels, sets, model, classes, self._batch)
        holds_scores = self._output.dtype.startswith("float") or self._width(self._output) > 1
        if holds_scores and truth.max() >= classes:
            cause = f"holds the label {truth.max()}, but the output {self._output.name!r} has {classes} classes"
            raise FileError(source, cause, "Give this model's classes, counted from 0. A regressor takes no labels.")
        rows = truth.reshape(-1, self._batch)
        return Labels(sets, rows.__getitem__, [rows.astype("<i8")])

    def _width(self, tensor: Tensor) -> int:
        return tensor.size // max(self._stored_batch, 1)

    def _rows(self, outputs: Outputs, position: int) -> Array:
        values = np.atleast_1d(outputs[position])
        width = self._width(self.graph.outputs[position]) if position in self._whole else values.shape[-1]
        return values.reshape(-1, width if width and values.size % width == 0 else values.shape[-1])

    def _decide(self, position: int, reference: Outputs, actual: Outputs) -> Decisions:
        wanted, got = self._rows(reference, position), self._rows(actual, position)
        if wanted.shape != got.shape:
            got = np.full(wanted.shape, np.nan)
        if wanted.shape[1] == 1 and wanted.dtype.kind != "f":  # the class itself
            margins = np.hstack([np.ones(wanted.shape), np.where(wanted == got, 1, -1)])
            after = np.nan_to_num(got[:, 0], nan=-1).astype(int)
            return Decisions(wanted[:, 0].astype(int), after, margins, np.zeros(margins.shape))
        return decide(wanted, got, self.postprocessing.holds_logits(position, wanted))


def decide(wanted: Array, got: Array, are_logits: bool) -> Decisions:
    """From each model's [rows, classes]."""
    scores = np.array([wanted, got], np.float64)
    if wanted.shape[1] == 1:
        scores = np.concatenate([np.zeros_like(scores) if are_logits else 1 - scores, scores], 2)
    before, after = scores.argmax(2)
    after[np.isnan(scores[1]).any(1)] = -1
    logits = scores.clip(-1e30, 1e30) if are_logits else np.log(scores.clip(0, 2) + _LEAST_PROBABILITY)
    is_chosen = np.arange(logits.shape[2]) == before[:, None]
    margins = logits[:, is_chosen] - np.where(is_chosen, -np.inf, logits).max(2)
    return Decisions(before, after, _finite(margins.T), _noise(logits, are_logits))


def expected_changes(margins: Array, judged: Decisions, close_share: float = _CLOSE_SHARE) -> float:
    """The share of these margins that lie within the noise of the judged rows."""
    (squares, weights), width = judged.noise.sum(axis=0), _close(margins, close_share)
    noise = math.sqrt(squares / weights) if weights else 0.0
    return float((sigmoid((margins + noise / 2) / width) - sigmoid((margins - noise / 2) / width)).mean())


def _close(margins: Array, share: float = _CLOSE_SHARE) -> float:
    """The width of a soft step in place of each margin's sign. Scaling all logits changes nothing."""
    return share * float(np.median(margins)) + 1e-12


def joined(samples: Iterable[Decisions]) -> Decisions:
    return Decisions(*map(np.concatenate, zip(*samples, strict=True)))


def _noise(logits: Array, are_exact: bool) -> Array:
    """`logits` is [the two models, rows, classes]. See `Decisions`."""
    count, rows = min(_RIVALS, logits.shape[2]), np.arange(logits.shape[1])[:, None]
    best = (-logits[0]).argpartition(count - 1)[:, :count]
    wanted, got = logits[:, rows, best[rows, (-logits[0, rows, best]).argsort()]]
    changes = _finite(np.diff(got - wanted))
    weights = np.ones(changes.shape) if are_exact else np.minimum(np.exp(wanted[:, 1:]) / _SHOWN_PROBABILITY, 1) ** 2
    weights *= wanted[:, 1:] > SHALLOWEST_MASK  # a class that is ruled out is no rival
    return _finite(np.array([weights * changes**2, weights]).sum(2).T)


def _finite(values: Array) -> Array:
    return values if np.isfinite(values).all() else np.nan_to_num(values)


def _heads(records: Sequence[Record]) -> list[Decisions]:
    return list(map(joined, zip(*(record.heads for record in records), strict=True)))


def _truth(records: Sequence[Any]) -> Array:
    return np.concatenate([record.truth for record in records])


def _share(hits: Array) -> float:
    return percent(int(hits.sum()), hits.size)


def _is_at_chance(chosen: Array, truth: Array) -> bool:
    """Unless it is right far more often than chance, or a little more often and by three standard errors."""
    _, indices = np.unique([chosen, truth], return_inverse=True)
    first, second = (np.bincount(each, minlength=indices.max() + 1) for each in indices.reshape(2, -1))
    skill, chance = kappa((chosen == truth).sum(), first, second), float(first @ second) / len(truth) ** 2
    return skill < 0.5 and (skill < 0.05 or skill < 3 * math.sqrt(chance / (1 - chance) / len(truth)))
