"""Tunes the range of single channels by their measured effect on the outputs.

A few early tensors usually cause most of the error, and what harms them is not what a histogram suggests. So each of
their channels in turn is rounded, or clipped, and the rest of the float model is run on it. Rounding is measured once,
since its error goes with the square of the step. Clipping is measured for each range, on the samples that it touches.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from qtool.calibration.collect import holds_state
from qtool.model import Array, Graph, Tensor
from qtool.progress import Progress
from qtool.quantizer.options.efforts import BEST
from qtool.quantizer.plan.encodings import Encoding
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.techniques.channel_errors import ChannelErrors, Downstream
from qtool.quantizer.techniques.gptq.inputs import MEMORY_CAP
from qtool.quantizer.techniques.gptq.walker import live_bytes
from qtool.quantizer.techniques.technique import Context, Technique, has_8_bit_activations
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import at_most
from qtool.transforms.channels.groups import ChannelGroups, apply_factors, channel_groups, storable
from qtool.transforms.channels.tracer import ceiling
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.tails import relative_tails
from qtool.transforms.useful_ranges import keeps_values

_SHRINKS = np.array([1.5, 1.3, 1.15, 1, 0.87, 0.75, 0.65, 0.56, 0.48, 0.4, 0.33], np.float32)
# Other data will clip more. A copy of the samples, grown by so many tails, stands in for it with this weight.
# Both were chosen by cross-validation.
_TAILS, _GROWN_WEIGHT = 2.0, 0.3
_HOPELESS = 1000  # a clipping error, in rounding errors
_SAMPLES = 128
_MIN_VALUES = 2000  # of one channel, over all samples; with fewer, the best range is chance
_MIN_SHARE = 0.01  # of the error
_PRODUCTS = 2e12  # the work allowed: a minute or two, counted so that every machine stops at the same point
_PASSES = 2  # over the samples, that one channel takes on average


def _applies(prepared: Prepared) -> bool:
    """Not where a channel's factor would cost the weights, nor where other operators hold the error."""
    settings, widened = prepared.settings, any(choice.measured for choice in prepared.choices.values())
    return has_8_bit_activations(prepared) and settings.granularity == "per-channel" and not (widened or settings.goals)


def tune_channels(prepared: Prepared, context: Context) -> bool:
    """Rescales channels of the main graph, while each tensor keeps its range."""
    if context.focuses:  # the error that is measured here is that of the background
        return False
    model = before_opaque_operators(prepared.model)
    graph = model.graphs[0]
    subsets = [
        subset for subset in context.fitting if subset.samples.graph_index == 0 and not is_ordered(subset.samples)
    ]
    if not subsets or graph is not prepared.model.graphs[0] or any(map(holds_state, graph.operators)):
        return False
    encodings, progress = context.planner.plan(prepared).encodings, context.progress
    count = max(min(_SAMPLES, MEMORY_CAP // live_bytes(graph)), 1)
    channel_errors = ChannelErrors(model, at_most(subsets, count), prepared.settings.threads)
    channels = channel_groups(prepared.model, prepared.stats, prepared.given_ranges.keys())
    factors = np.ones(channels.total, np.float32)
    chosen = _worth_tuning(graph, channels, encodings, channel_errors, progress)
    for done, tensors in enumerate(chosen):
        progress("Tuning channels", done, len(chosen))
        errors = np.zeros((channels.total, len(_SHRINKS)))
        for tensor in tensors:
            numbers = channels.numbers[tensor]
            groups = np.unique(numbers[numbers > 0])
            members = [np.flatnonzero(numbers == group) for group in groups]
            measure = partial(_errors_by_shrink, encodings[tensor], 1 + _TAILS * relative_tails(tensor, prepared.stats))
            errors[groups] += channel_errors.try_each(tensor, members, measure)
        measured = errors.all(axis=1)
        if any(ceiling(op) < np.inf and op.outputs[0] in tensors for op in graph.operators):
            errors[:, _SHRINKS > 1] = np.inf  # its upper limit cannot move
        factors[measured] /= _SHRINKS[errors[measured].argmin(axis=1)]
    prepared.chosen_ranges = prepared.as_chosen().ranges
    apply_factors(prepared.model, prepared.stats, channels, storable(factors))
    prepared.clips_harmlessly = bool((factors != 1).any())
    return prepared.clips_harmlessly


def _rounding_error(encoding: Encoding, downstream: Downstream, channels: Array) -> float:
    step = np.float32(encoding.scale)
    return downstream.error(channels, lambda values: np.rint(values / step) * step)


def _errors_by_shrink(encoding: Encoding, growths: Array, downstream: Downstream, channels: Array) -> Array:
    rounding = _rounding_error(encoding, downstream, channels)
    clipping = np.full(len(_SHRINKS), _HOPELESS * rounding)
    for position, shrink in enumerate(_SHRINKS):
        low, high = (np.float32(end * shrink) for end in encoding.range)
        clipping[position] = max(downstream.error(channels, partial(np.clip, a_min=low, a_max=high)), 0)
        if shrink <= 1 and clipping[position] > rounding:  # no narrower range can make up for that
            break
    # Larger values clip as these do in a narrower range, so their error can be read from the same curve.
    growth, narrowing = growths[channels].max(), -np.log(_SHRINKS)
    grown = np.square(growth * np.interp(narrowing + np.log(growth), narrowing, np.sqrt(clipping)))
    return np.asarray(rounding * _SHRINKS**2 + clipping + _GROWN_WEIGHT * grown)


def _worth_tuning(
    graph: Graph,
    channels: ChannelGroups,
    encodings: dict[Tensor, Encoding],
    channel_errors: ChannelErrors,
    progress: Progress,
) -> list[list[Tensor]]:
    """Sets of tensors that share factors, those with the most error for their cost first, within the allowed work."""
    rounded = {
        t for op in graph.operators if not keeps_values(op) for t in op.outputs if t in encodings and encodings[t].scale
    }
    families = [
        [t for t in family if t in rounded and channel_errors.reaches_output(t)] for family in channels.families()
    ]
    families = [f for f in families if f and all(channel_errors.count * t.size >= _MIN_VALUES * t.shape[-1] for t in f)]
    costs = [sum(channel_errors.cost(t) * t.shape[-1] * _PASSES for t in family) for family in families]
    affordable = [(family, cost) for family, cost in zip(families, costs, strict=True) if cost <= _PRODUCTS]
    harms: list[float] = []
    for family, _ in affordable:
        progress("Probing tensors", len(harms), len(affordable))
        whole = (
            channel_errors.try_each(t, [np.arange(t.shape[-1])], partial(_rounding_error, encodings[t])) for t in family
        )
        harms.append(sum(error for (error,) in whole))
    chosen, spent = [], 0.0
    for harm, (family, cost) in sorted(zip(harms, affordable, strict=True), key=lambda pair: -pair[0] / pair[1][1]):
        if harm > _MIN_SHARE * sum(harms) and spent + cost <= _PRODUCTS:
            chosen.append(family)
            spent += cost
    return chosen


CHANNEL_TUNING = Technique(
    "tuning", _applies, edit=tune_channels, effort=BEST, needs=("equalization", "ranges", "sweep"), on_trial=True
)
