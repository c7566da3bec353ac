"""The forms that each operator may take, from the narrowest to the widest, and what each costs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from qtool.evaluation.postprocessing import tail
from qtool.model import Operator, Tensor
from qtool.model.dtypes import stored_bytes
from qtool.operators import record_of
from qtool.options.rules import Choice
from qtool.options.settings import Settings
from qtool.plan import front_end, speed
from qtool.plan.float_activations import fastest_and_most_accurate, pinned, runs_in
from qtool.plan.planner import Slot
from qtool.plan.precision import decide, weight_positions
from qtool.plan.prepared import Overrides, Prepared
from qtool.runtime.subsets import feedback_of
from qtool.search.candidates import CandidateBuilder
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms.cut import needed_for
from qtool.transforms.joins import head_of
from qtool.transforms.layers import macs
from qtool.transforms.legalize.channel_scales import pointwise_as_dense

_BLOCK_SIZE = 32  # the smallest that XNNPACK takes, and so the most accurate
# Even where a wider operator costs no time, an NPU may refuse it. So all of them together count as this much time.
_TIE_BREAK = 0.01


class Rung(NamedTuple):
    """One form of a unit: an operator, or the operators that share weights."""

    overrides: Overrides
    cost: float
    read_values: int = 0  # by a layer; as many are converted if its precision is not that of what comes before
    stores_more: bool = False  # than the lowest rung
    delay: float = 0.0  # where the cost is in bytes: what it adds, as a share of the float model's time


# The rungs of each unit, in the order in which they run. All have as many: one that lacks a form repeats the last.
Ladder = list[list[Rung]]


class Ladders:
    """`start` holds what has been chosen so far. It is the lowest rung of every ladder but that of the size."""

    def __init__(self, builder: CandidateBuilder, start: Overrides) -> None:
        self._builder, self._settings = builder, builder.settings
        self._prepared = builder.prepared.variant(start) if start else builder.prepared
        self._operators = list(self._prepared.model.operators())
        decisions = decide(self._prepared) if start else builder.decisions
        self._now = {
            position: pinned(decisions[op])
            for position, op in enumerate(self._operators)
            if op in decisions and op.outputs and not decisions[op].forced
            if builder.prepared.choice_for(builder.operators[position]).precision is None
            or decisions[op][:2] == ("weight-only", front_end.REASON)  # a goal or spare bytes may still widen it
        }

    def float_loops(self) -> Overrides:
        """An integer loop has one scale for what it starts with and what it ends with.

        A float one has an integer body too, and costs only a conversion on each side of each iteration.
        """
        reason = "an integer loop has one scale for all its iterations"
        loops = (at for at in self._integer() if self._operators[at].kind == "WHILE")
        return dict.fromkeys(loops, Choice("float32", reason, measured=True)) if self._may_float else {}

    def float_head(self) -> Overrides:
        """What follows the last layers. A detector decodes its boxes there, and each step in 8 bits moves them."""
        builder, head = self._builder, {op for graph in self._prepared.model.entry_graphs() for op in head_of(graph)}
        free = (at for at in self._integer() if speed.may_leave_integers(builder.prepared, builder.operators[at]))
        choice = Choice(
            "float32", "it follows the last layers, and takes next to no time", measured=True, for_speed=True
        )
        return {
            at: choice
            for at in free
            if self._operators[at] in head and runs_in(self._prepared, self._operators[at], "float32")
        }

    def all_float(self) -> Overrides:
        return dict.fromkeys(self._now, Choice("float32"))

    def of_hazards(self) -> Ladder:
        hazards = (position for position in self._integer() if record_of(self._operators[position]).hazard)
        return self._ladder(hazards, lambda _: self._wider_types, Choice(measured=True))

    def without_layers(self) -> Ladder:
        """Where integers are wanted, layers stay so, but for those that feed a state or write unlike columns."""
        types, heads, recurrent = self._wider_types, set(self._unlike_heads()), set(self._recurrent())

        def forms(op: Operator) -> list[str | None]:
            if not _multiplies_matrices(op):
                return list(types)
            if op in heads:
                return [self._small_and_float(op) if dtype == "float32" else dtype for dtype in types]
            return [dtype if op in recurrent and dtype == "int16" else None for dtype in types]

        return self._ladder(self._integer(), forms, Choice(measured=True))

    def with_enclosed(self, widened: Overrides, ladder: Ladder) -> Overrides:
        """Adds the ladder's operators that lie between widened ones. Integers there would only add conversions."""
        others = {at: choice for rungs in ladder if rungs[0] != rungs[-1] for at, choice in rungs[-1].overrides.items()}
        precisions = {choice.precision for choice in widened.values()}
        enclosed = {at for at, choice in others.items() if at not in widened} if len(precisions) == 1 else set()
        users: defaultdict[Tensor, set[int]] = defaultdict(set)
        for position, op in enumerate(self._operators):
            for tensor in op.operands + op.outputs:
                if tensor.dtype == "float32" and not tensor.is_constant:
                    users[tensor].add(position)
        for graph in self._prepared.model.graphs:
            for port in graph.inputs + graph.outputs:
                users[port].add(-1)
        while exposed := enclosed & set().union(*(ops for ops in users.values() if ops - enclosed - widened.keys())):
            enclosed -= exposed
        wide = next(iter(widened.values()), Choice())
        return {
            **widened,
            **{at: wide for at in enclosed if runs_in(self._prepared, self._operators[at], wide.precision or "")},
        }

    def for_speed(self, reason: str) -> Ladder:
        """Float activations in their fastest form, and then in their most accurate. Weights stay small."""
        builder = self._builder
        positions = (at for at in self._now if speed.may_leave_integers(builder.prepared, builder.operators[at]))
        forms = partial(fastest_and_most_accurate, self._prepared)
        return self._ladder(positions, forms, Choice(None, reason, measured=True, for_speed=True))

    def for_goal(self, reason: str, large_weights: bool) -> Ladder:
        """Any operator may be widened. Only with `large_weights` does a wider form store more."""
        narrow_types = [dtype for dtype in self._wider_types if dtype != "float32"] if self._settings.is_static else []

        def forms(op: Operator) -> list[str | None]:
            small = fastest_and_most_accurate(self._prepared, op) if self._may_float else []
            return [*narrow_types, *small, *(["float32"] if large_weights and self._may_float else [])]

        positions = [at for at, choice in self._now.items() if choice.precision != "float32" or choice.for_speed]
        return self._ladder(positions, forms, Choice(None, reason, measured=True))

    def to_float_weights(self, reason: str) -> Ladder:
        """For the layers that have float activations already."""
        layers = (at for at, choice in self._now.items() if choice.precision in ("dynamic", "weight-only"))
        return self._ladder(layers, lambda _: ["float32"], Choice(None, reason, measured=True))

    def to_int8_weights(self, reason: str) -> Ladder:
        """From int4. The cost is a share of the weights. With float activations, the faster kernel may change too."""
        in_int8 = replace(self._prepared, settings=self._settings._replace(weights="int8"))
        counts = {at: _weight_count(op) for at in self._now if weight_positions(op := self._operators[at])}

        def rungs(at: int) -> list[Rung]:
            op, now = self._operators[at], self._now[at]
            fastest = now.precision in ("dynamic", "weight-only") and fastest_and_most_accurate(in_int8, op)[0]
            wide = now._replace(precision=fastest or now.precision, reason=reason, weights="int8", measured=True)
            return [Rung({at: now}, 0), Rung({at: wide}, counts[at] / sum(counts.values()), op.operand(0).size, True)]

        return [rungs(at) for at in counts if counts[at]]

    def of_weights(self) -> Ladder:
        """Int4, int4 in blocks and int8, for each buffer whose users can all read them. The cost is in bytes."""
        plan = self._builder.context.planner.plan(self._prepared)
        positions = {op: position for position, op in enumerate(self._operators)}

        def rung(slots: list[Slot], block_size: int) -> Rung | None:
            choices = {op: self._with_int4(positions[op]) for op, _ in slots}
            precisions = {op: choice.precision or plan.precision_of(op) for op, choice in choices.items()}
            if not (form := common_form(self._settings, precisions, "int4", block_size)) or form.dtype != "int4":
                return None
            overrides = {positions[op]: choice._replace(block_size=form.block_size) for op, choice in choices.items()}
            delay = sum(self._delay_of_int4(op, plan.precision_of(op), precisions[op]) for op in precisions)
            return Rung(overrides, weight_bytes(slots, form), delay=delay)

        ladder = []
        for slots in plan.weight_users().values():
            form = plan.weight_schemes[slots[0]]
            is_free = form.dtype != "int4" and not any(self._prepared.choice_for(op).weights for op, _ in slots)
            if is_free and (smallest := rung(slots, 0)):
                ladder.append([smallest, rung(slots, _BLOCK_SIZE) or smallest, Rung({}, weight_bytes(slots, form))])
        return ladder

    def _with_int4(self, position: int) -> Choice:
        """Where it has the faster of two kernels with float activations, that may be the other one for int4."""
        op, chosen = self._operators[position], self._prepared.choice_for(self._operators[position])
        fastest = chosen.for_speed and fastest_and_most_accurate(self._in_int4, op)[0]
        if fastest and (form := self._in_int4.weight_scheme(op, fastest)) and form.dtype == "int4":
            return chosen._replace(precision=fastest, weights="int4")
        return Choice(weights="int4")

    def _delay_of_int4(self, op: Operator, before: str, after: str) -> float:
        """A 1x1 CONV_2D is written as a dense layer if another has int4, as a classifier's last mostly does."""
        has_dense = any(each.kind == "FULLY_CONNECTED" for each in self._operators)
        if not self._float_time or (has_dense and pointwise_as_dense(op)):
            return 0.0
        return max(_time(self._in_int4, op, after) - _time(self._prepared, op, before), 0) / self._float_time

    @cached_property
    def _float_time(self) -> float:
        return sum(_time(self._prepared, self._operators[at], "float32") for at in self._now)

    @cached_property
    def _in_int4(self) -> Prepared:
        return replace(self._prepared, settings=self._settings._replace(weights="int4"))

    @property
    def _wider_types(self) -> list[str]:
        """The cheapest first."""
        types = () if self._settings.strict else self._settings.target.wider_types
        return [dtype for dtype in types if dtype != self._settings.mode]

    @property
    def _may_float(self) -> bool:
        return "float32" in self._wider_types

    def _integer(self) -> list[int]:
        return [position for position, choice in self._now.items() if choice.precision == self._settings.mode]

    def _small_and_float(self, op: Operator) -> str:
        return "dynamic" if weight_positions(op) and "dynamic" in self._settings.target.modes else "float32"

    def _ladder(
        self, positions: Iterable[int], forms: Callable[[Operator], Sequence[str | None]], why: Choice
    ) -> Ladder:
        rung, ladder = self._rung_maker(), []
        for position in positions:
            op, choices = self._operators[position], [self._now[position]]
            for precision in forms(op):
                is_wider = precision and _WIDTHS[precision] > _WIDTHS[choices[-1].precision or ""]
                takes = precision and is_wider and runs_in(self._prepared, op, precision)
                choices.append(why._replace(precision=precision) if takes else choices[-1])
            ladder.append([rung(position, choice) for choice in choices])
        return ladder if any(rungs[0] != rungs[-1] for rungs in ladder) else []

    def _rung_maker(self) -> Callable[[int, Choice], Rung]:
        """A rung's cost is what it adds, as a share of the float model's time plus a share of the weights' bytes."""
        prepared, costs, operators = self._prepared, self._settings.costs, [self._operators[at] for at in self._now]
        all_weights, all_macs = sum(map(_weight_count, operators)) or 1, sum(map(macs, operators)) or 1
        time, all_time = partial(_time, prepared), self._float_time or 1

        def rung(position: int, choice: Choice) -> Rung:
            op, before, after = self._operators[position], self._now[position].precision or "", choice.precision or ""
            # Without a table of costs, an operator counts once for itself and once for its multiplications.
            share = (1 / len(operators) + macs(op) / all_macs) * (_WIDTHS[after] - _WIDTHS[before])
            slower = max(time(op, after) - time(op, before), 0) / all_time + _TIE_BREAK * share if costs else share
            # A float weight takes three bytes more than an int8 one.
            larger = 3 * _weight_count(op) / all_weights if after == "float32" != before else 0
            return Rung({position: choice}, slower + larger, op.operand(0).size if macs(op) else 0, larger > 0)

        return rung

    def _unlike_heads(self) -> Iterator[Operator]:
        """The last layers ahead of a float output whose columns are in unlike units."""
        evaluator = self._builder.evaluator
        for index, at in evaluator.small_columns if evaluator and self._settings.output_type == "float32" else ():
            graph = self._prepared.model.graphs[index]
            yield from tail(graph, graph.outputs[at])

    def _recurrent(self) -> Iterator[Operator]:
        """A cell that hardly forgets adds up the rounding of every step."""
        graphs = self._prepared.model.graphs
        for index, output, _ in feedback_of([subset.samples for subset in self._builder.context.calibration]):
            yield from needed_for(graphs[index], [graphs[index].outputs[output]])
        for op in self._operators:
            if op.kind == "WHILE":
                yield from op.subgraphs["body_subgraph_index"].operators


# How far each precision is from 8-bit integers.
_WIDTHS = {"int8": 0, "uint8": 0, "int16": 1, "dynamic": 2, "weight-only": 3, "float16": 3, "float32": 4}


def _time(prepared: Prepared, op: Operator, precision: str) -> float:
    costs = prepared.settings.costs
    return costs.nanoseconds(speed.kernel_for(prepared, op, precision)) if costs else 0.0


def _multiplies_matrices(op: Operator) -> bool:
    """Or reads a table, which would be stored in float."""
    return bool(weight_positions(op) or op.subgraphs) or op.kind == "BATCH_MATMUL" or speed.reads_table(op)


def _weight_count(op: Operator) -> int:
    """Of its matrices, or of the table that it reads."""
    positions = [0] if speed.reads_table(op) else weight_positions(op)
    return sum(op.operand(position).size for position in positions)


def common_form(settings: Settings, users: Mapping[Operator, str], dtype: str, block_size: int) -> WeightScheme | None:
    """The closest to this that the target runs, if that is the same for all users, each at its precision."""
    target, granularity = settings.target, settings.granularity
    forms = {target.weight_scheme(op, precision, dtype, granularity, block_size) for op, precision in users.items()}
    return forms.pop() if len(forms) == 1 else None


def weight_bytes(users: list[Slot], form: WeightScheme) -> int:
    """Block scales are float16 and stored once. Each signature holds a float32 and an int64 for each channel."""
    (op, position), holders = users[0], len({op.operand(position) for op, position in users})
    tensor, role = op.operand(position), record_of(op).weights
    channels = tensor.shape[role.axis(op) if role else 0] if form.per_channel else 0
    scales = 2 * tensor.size // form.block_size if form.block_size else 12 * holders * channels
    return stored_bytes(form.dtype, tensor.size) + scales
