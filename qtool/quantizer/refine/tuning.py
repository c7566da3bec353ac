"""Tunes the range of single channels by their measured effect on the outputs.

A few early tensors usually cause most of the error, and what harms them is not what a histogram suggests. So each of
their channels in turn is rounded with a narrower or wider range, and the rest of the float model is run on it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.quantizer.calibrate import holds_state
from qtool.quantizer.draft import Draft, Progress
from qtool.quantizer.plan.forms import Form
from qtool.quantizer.refine.sweep import MEMORY_CAP
from qtool.quantizer.refine.walker import live_bytes, products
from qtool.quantizer.selection import Pick, at_most, sample_ids
from qtool.runtime.excerpt import excerpt
from qtool.runtime.litert import Program, Session
from qtool.runtime.steps import is_ordered
from qtool.runtime.workers import share_out
from qtool.transforms.channel_groups import ChannelGroups, apply_factors, channel_groups, storable
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.useful_ranges import keeps_values

_SHRINKS = np.array([1, 1.15, 0.87, 0.75, 0.63, 0.5], np.float32)
_SAMPLES = 128
_MIN_VALUES = 2000  # of one channel, over all samples; with fewer, the best range is chance
_MIN_SHARE = 0.03  # of the error
_MIN_GAIN = 0.95
_PRODUCTS = 2e12  # the work allowed: a minute or two, counted so that every machine stops at the same point
_RUN_COST = 2e6  # what starting one run costs, in products

Trial = tuple[Array, float]  # the channels to round, and what to multiply their range by


def tune_channels(draft: Draft, forms: dict[Tensor, Form], picks: Sequence[Pick], progress: Progress) -> bool:
    """Rescales channels of the main graph, while each tensor keeps its range in `forms`. False if none changed."""
    model = before_opaque_operators(draft.model)
    graph = model.graphs[0]
    picks = [pick for pick in picks if pick.samples.graph_index == 0 and not is_ordered(pick.samples)]
    if not picks or graph is not draft.model.graphs[0] or any(map(holds_state, graph.operators)):
        return False
    count = max(min(_SAMPLES, MEMORY_CAP // live_bytes(graph)), 1)
    prober = _Prober(
        model, [owner[index] for owner, index in sample_ids(at_most(picks, count))], draft.settings.threads
    )
    channels = channel_groups(graph, draft.seen, draft.given_ranges.keys())
    factors = np.ones(channels.total, np.float32)
    chosen = _worth_tuning(graph, channels, forms, prober, progress)
    for done, tensors in enumerate(chosen):
        progress("Tuning channels", done, len(chosen))
        errors = np.zeros((channels.total, len(_SHRINKS), 2))
        for tensor in tensors:
            numbers = channels.numbers[tensor]
            groups = np.unique(numbers[numbers > 0])
            trials = [(np.flatnonzero(numbers == group), float(shrink)) for group in groups for shrink in _SHRINKS]
            errors[groups] += prober.errors(tensor, forms[tensor], trials).reshape(len(groups), -1, 2)
        if any(op.activation == "RELU6" and op.outputs[0] in tensors for op in graph.operators):
            errors[:, _SHRINKS > 1] = np.inf  # its limit of 6 cannot move
        factors /= _best_shrinks(errors)
    ranges = dict(draft.seen.ranges)
    apply_factors(graph, draft.seen, channels, storable(factors))
    draft.seen.ranges = ranges
    return bool((factors != 1).any())


def _best_shrinks(errors: Array) -> Array:
    """A change must help in both halves of the samples."""
    helps = np.asarray((errors < _MIN_GAIN * errors[:, :1]).all(axis=2))
    helps[:, 0] = True
    return np.asarray(_SHRINKS[np.where(helps, errors.sum(axis=2), np.inf).argmin(axis=1)])


def _worth_tuning(
    graph: Graph, channels: ChannelGroups, forms: dict[Tensor, Form], prober: _Prober, progress: Progress
) -> list[list[Tensor]]:
    """Sets of tensors that share factors, those with the most error for their cost first, within the allowed work."""
    rounded = {t for op in graph.operators if not keeps_values(op) for t in op.outputs if t in forms and forms[t].scale}
    families = [[tensor for tensor in family if tensor in rounded] for family in channels.families()]
    families = [f for f in families if f and all(prober.count * t.size >= _MIN_VALUES * t.shape[-1] for t in f)]
    costs = [sum(prober.cost(t) * t.shape[-1] * len(_SHRINKS) for t in family) for family in families]
    affordable = [(family, cost) for family, cost in zip(families, costs, strict=True) if cost <= _PRODUCTS]
    harms: list[float] = []
    for family, _ in affordable:
        progress("Probing tensors", len(harms), len(affordable))
        harms.append(sum(prober.errors(t, forms[t], [(np.arange(t.shape[-1]), 1.0)]).sum() for t in family))
    chosen, spent = [], 0.0
    for harm, (family, cost) in sorted(zip(harms, affordable, strict=True), key=lambda pair: -pair[0] / pair[1][1]):
        if harm > _MIN_SHARE * sum(harms) and spent + cost <= _PRODUCTS:
            chosen.append(family)
            spent += cost
    return chosen


class _Prober:
    """Runs what comes after one tensor, with that tensor rounded and all else exact."""

    def __init__(self, model: Model, samples: Sequence[Sequence[Array]], threads: int) -> None:
        self._model, self._samples, self._threads = model, samples, threads
        self.count, graph = len(samples), model.graphs[0]
        # A softmax hides the error on every sample that it is sure of, which leaves too few to choose by.
        self._logits = {op.outputs[0]: op.operand(0) for op in graph.operators if op.kind == "SOFTMAX"}
        self._outputs = [self._logits.get(tensor, tensor) for tensor in graph.outputs if tensor.dtype == "float32"]

    def cost(self, tensor: Tensor) -> float:
        return self.count * (_RUN_COST + sum(products(op) + 16 * op.outputs[0].size for op in self._after(tensor)))

    def errors(self, tensor: Tensor, form: Form, trials: Sequence[Trial]) -> Array:
        """[trials, 2]: the error in each half of the samples, less what bias correction will remove."""
        operators = self._after(tensor)
        outputs = [result for op in operators for result in op.outputs if result in self._outputs]
        errors = np.zeros((len(trials), 2))
        if not outputs:
            return errors
        rest = excerpt(self._model, operators, outputs)
        position, starts = rest.graphs[0].inputs.index(tensor), self._values_of(rest.graphs[0].inputs)

        def run(session: Session, trial: Trial | None) -> list[Array]:
            results = []
            for start in starts:
                changed = _rounded(start[position], form, *trial) if trial else start[position]
                results.append(session.run([*start[:position], changed, *start[position + 1 :]]))
            return [self._as_rows(output, arrays) for output, *arrays in zip(outputs, *results, strict=True)]

        def work(rows: Iterator[int]) -> None:
            session = program.session()
            for row in rows:
                for wanted, got in zip(exact, run(session, trials[row]), strict=True):
                    noise = np.square(got - wanted - (got - wanted).mean(axis=0)).sum(axis=1)
                    errors[row] += np.array([noise[::2].sum(), noise[1::2].sum()]) / (np.square(wanted).sum() + 1e-30)

        with Program(rest) as program:
            exact = run(program.session(), None)
            share_out(work, range(len(trials)), self._threads)
        return errors

    def _after(self, tensor: Tensor) -> list[Operator]:
        reached, operators = {tensor}, []
        for op in self._model.graphs[0].operators:
            if reached.intersection(op.operands):
                reached.update(op.outputs)
                operators.append(op)
        return operators

    def _values_of(self, tensors: list[Tensor]) -> list[list[Array]]:
        with Program(self._model) as program:
            session, values = program.session(keep_tensors=True), []
            for sample in self._samples:
                session.invoke(sample)
                values.append([session.read(tensor) for tensor in tensors])
        return values

    def _as_rows(self, output: Tensor, arrays: list[Array]) -> Array:
        if output in self._logits.values():
            arrays = [array - array.mean(axis=-1, keepdims=True) for array in arrays]
        length = min(array.size for array in arrays)
        return np.nan_to_num(np.array([array.reshape(-1)[:length] for array in arrays], np.float64), posinf=0, neginf=0)


def _rounded(values: Array, form: Form, channels: Array, shrink: float) -> Array:
    (low, high), step = form.range, np.float32(form.scale * shrink)
    rounded = values.copy()
    rounded[..., channels] = np.clip(np.rint(values[..., channels] / step) * step, low * shrink, high * shrink)
    return rounded
