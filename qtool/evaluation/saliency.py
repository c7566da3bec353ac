"""Finds the few rows of an output that decide the result: the anchors that fire, the edge of a mask.

Nearly all of such an output is background. An error that is summed over all of it says little about the task, and a
fit that makes that sum least trades the rare, strong responses away.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qtool.evaluation.metric import Outputs
from qtool.evaluation.output_error import PartError
from qtool.evaluation.parts import Part
from qtool.evaluation.postprocessing import APPLIED, OutputPostprocessing, is_mostly_no, last_step, sigmoid, softmax
from qtool.model import Array, Graph

_MIN_ROWS = 64  # fewer are a list of results, and have no background
# A response is strong above this probability, the lowest at which detectors show a box, and rare below this share.
_STRONG, _RARE_SHARE = 0.25, 0.05
# Quantization moves a logit by a unit or two, so rows that are that far from mattering count too.
_TEMPERATURE = 2.0
# The share of an output's weight that is spread evenly. Less serves the task better, and the raw values worse: those
# are still the result unless the user says otherwise. Chosen on a face detector and a pose model, with their
# calibration and test photos swapped.
_BACKGROUND, _DECLARED_BACKGROUND = 0.08, 0.02

RowWeights = Callable[[Array], Array]  # from an output to its weights, with the channel axis of length 1
Rows = dict[int, Array]  # the weights of one sample, by the output's position


class OutputSaliency:
    def __init__(
        self, graph: Graph, postprocessing: OutputPostprocessing, samples: Sequence[Outputs], is_declared: bool = False
    ) -> None:
        """`samples` are outputs of the float model. `is_declared` says that the user named a task or logits."""
        self._weighers: dict[int, tuple[int, RowWeights]] = {}  # for each output: whose values decide, and how
        self._logits: set[int] = set()
        self.ignored = postprocessing.ignored
        self.background = _DECLARED_BACKGROUND if is_declared else _BACKGROUND
        left_out = {*postprocessing.ignored, *postprocessing.ranked}  # a rank is no position in the image
        maps = [at for at, values in enumerate(samples[0]) if at not in left_out and _has_rows(values)]
        detections = {}
        for at in maps:
            function, values = postprocessing.functions.get(at), [outputs[at] for outputs in samples]
            are_logits = function == "sigmoid" or (function is None and is_mostly_no(values))
            if function != "softmax" and (rare := _rare_channels(values, are_logits)).any():
                detections[at] = partial(_response, channels=rare, are_logits=are_logits)
            elif function or are_logits or last_step(graph, graph.outputs[at]) in APPLIED:
                self._weighers[at] = at, partial(_doubt, function="sigmoid" if are_logits else function)
            self._logits |= {at} if are_logits else set()
        for at in maps:  # a box matters where its score does
            rows = _collapsed(samples[0][at]).shape
            scores = [other for other in detections if _collapsed(samples[0][other]).shape == rows]
            if scores and at not in self._weighers:
                source = min(scores, key=lambda other: samples[0][other].size)
                self._weighers[at] = source, detections[source]
        self._means = {
            at: np.mean([how(each[source]).mean() for each in samples]) for at, (source, how) in self._weighers.items()
        }
        self._weighers = {at: weigher for at, weigher in self._weighers.items() if self._means[at] > 0}
        self.has_rare_responses = any(source in detections for source, _ in self._weighers.values())

    @property
    def outputs(self) -> list[int]:
        return sorted(self._weighers)

    def weights(self, outputs: Outputs) -> Rows:
        """Of each row of the outputs that have a focus. Over many samples their mean is 1."""
        return {
            at: np.nan_to_num(how(outputs[source]) / self._means[at]) for at, (source, how) in self._weighers.items()
        }

    def read(self, position: int, values: Array) -> Array:
        return sigmoid(values / _TEMPERATURE) if position in self._logits else values


class SalientError:
    """The SQNR of each output that has a focus, with its rows weighted."""

    def __init__(self, graph: Graph, saliency: OutputSaliency) -> None:
        self._saliency = saliency
        self.errors = [PartError(Part(graph.outputs[at].name, at)) for at in saliency.outputs]

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        weights = self._saliency.weights(reference)
        for error in self.errors:
            at = error.part.output
            if reference[at].shape == actual[at].shape:
                error.add(*(np.sqrt(weights[at]) * self._saliency.read(at, each[at]) for each in (reference, actual)))
            else:
                error.add(reference[at], actual[at])


def _channel_axis(values: Array) -> int:
    """Channels come first or last, and are fewer than the anchors or the pixels of a row."""
    return 1 if values.shape[1] < values.shape[-1] and values.shape[1] < values.shape[2] else values.ndim - 1


def _collapsed(values: Array) -> Array:
    return np.asarray(values.max(_channel_axis(values), keepdims=True))


def _has_rows(values: Array) -> bool:
    return (
        values.dtype.kind == "f"
        and values.ndim > 2
        and values.size >= _MIN_ROWS * values.shape[_channel_axis(values)] > 0
    )


def _rare_channels(samples: Sequence[Array], are_logits: bool) -> Array:
    """Those that hold probabilities, of which a few are strong and the rest next to nothing."""
    axes = tuple(axis for axis in range(samples[0].ndim) if axis != _channel_axis(samples[0]))
    chances = (sigmoid(values) if are_logits else values for values in samples)
    facts = np.array([(p.min(axes), p.max(axes), (p > _STRONG).mean(axes), p.mean(axes)) for p in chances])
    lows, highs, strong, means = facts.swapaxes(0, 1)
    in_range = (lows.min(axis=0) >= 0) & (highs.max(axis=0) <= 1)
    return np.asarray(in_range & strong.any(axis=0) & (np.maximum(strong, means).mean(axis=0) < _RARE_SHARE))


def _response(values: Array, channels: Array, are_logits: bool) -> Array:
    axis = _channel_axis(values)
    peaks = values.compress(channels, axis).max(axis, keepdims=True)
    return np.square(sigmoid(peaks / _TEMPERATURE) if are_logits else peaks)


def _doubt(values: Array, function: str | None) -> Array:
    """The slope of the function, which is where an error in the logits shows."""
    chances = values if function is None else (softmax if function == "softmax" else sigmoid)(values / _TEMPERATURE)
    return np.asarray(np.maximum(chances * (1 - chances), 0).sum(_channel_axis(values), keepdims=True))
