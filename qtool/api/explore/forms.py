"""The forms that are worth trying for a target, as options of `quantize`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from qtool.api.request import Request
from qtool.model import Model, Operator
from qtool.operators import record_of
from qtool.options.rules import match_rules
from qtool.plan.precision import decide
from qtool.plan.prepare import plain_float, prepare
from qtool.reports.results.quantize import QuantizeReport
from qtool.targets.costs import Kernel
from qtool.targets.modes import STATIC
from qtool.targets.target import Target
from qtool.transforms.statistics import Statistics

_BLOCK_SIZE = 32
# Fitting runs a model hundreds of times, and LiteRT's kernels for int16, and for convolutions in int4, are slow. From
# this time for a sample on, such a form takes longer to make than all others, and float beats it in all but size.
_MOST_NANOSECONDS, _MOST_TIMES_FLOAT = 2.5e7, 2


class Form(NamedTuple):
    name: str
    options: dict[str, Any]


def default_form(target: Target, has_data: bool) -> Form:
    """What `quantize` does when it is given no flags."""
    return Form(target.mode_with_data if has_data else target.mode_without_data or "", {})


def has_wide_layers(report: QuantizeReport) -> bool:
    """Whether speed gave float activations to a layer, and not only to operators between the layers."""
    return any(op["for_speed"] and op["precision"] != "float32" for op in report["wide_operators"])


def is_mixed(report: QuantizeReport) -> bool:
    return report["settings"]["mode"] in STATIC and any(op["for_speed"] for op in report["wide_operators"])


def other_forms(model: Model, target: Target, default: Form, report: QuantizeReport, has_data: bool) -> Iterator[Form]:
    """`report` is the default's."""
    modes = [mode for mode in target.modes if has_data or mode not in STATIC]
    # Weight-only is dynamic range's size without its speed, and uint8 is int8 with coarser weights.
    needless = {default.name, "uint8", *(["weight-only"] if "dynamic" in modes else [])}
    yield from (Form(mode, {"mode": mode}) for mode in modes if mode not in needless)
    if narrow := [mode for mode in target.int4_modes if mode in modes]:
        # Where the search left no activation an integer, it would not with fewer bits either.
        if is_mixed(report) and not report["operators"].keys() & STATIC and "dynamic" in narrow:
            yield Form("int4", {"weights": "int4", "mode": "dynamic"})
        else:
            yield Form("int4", {"weights": "int4"} | ({} if default.name in narrow else {"mode": narrow[0]}))
    if (blocks := [mode for mode in target.block_modes if mode in modes]) and _suits_blocks(model, target, blocks[0]):
        yield Form("int4-blocks", {"mode": blocks[0], "weights": "int4", "block_size": _BLOCK_SIZE})


def repeats_default(request: Request, report: QuantizeReport) -> bool:
    """Whether it asks for dynamic range, which the default, whose report this is, has come to by itself."""
    settings, counts = request.settings, report["operators"]
    if settings.mode != "dynamic" or settings.weights != report["settings"]["weights"] or counts.keys() & STATIC:
        return False
    model = plain_float(request.model, settings, request.data_options.input_shapes)
    decisions = decide(prepare(model, settings, Statistics(), match_rules(model, ())))
    return Counter(decision.precision for decision in decisions.values()) == counts


def takes_too_long(request: Request) -> bool:
    """Whether the delegate leaves its layers to slow kernels, as they are or in float, and the model is large."""
    settings, costs, graph = request.settings, request.settings.target.costs, request.model.graphs[0]
    if not costs or request.package:
        return False

    def kernel(op: Operator, precision: str) -> Kernel:
        wanted = settings.weights, settings.granularity, settings.block_size
        return Kernel(op, precision, settings.target.weight_scheme(op, precision, *wanted))

    left = (
        op for op in graph.operators if record_of(op).is_layer and not costs.is_delegated(kernel(op, settings.mode))
    )
    time = sum(max(costs.nanoseconds(kernel(op, each)) for each in (settings.mode, "weight-only")) for op in left)
    return time > max(_MOST_NANOSECONDS, _MOST_TIMES_FLOAT * costs.total(graph))


def _suits_blocks(model: Model, target: Target, mode: str) -> bool:
    """Whether most weights are in layers that can have blocks."""
    layers = {op: op.input(role.position) for op in model.operators() if (role := record_of(op).weights)}
    total = in_blocks = 0
    for op, weights in layers.items():
        if weights and weights.shape:
            form = target.weight_scheme(op, mode, "int4", "per-channel", _BLOCK_SIZE)
            total += weights.size
            in_blocks += weights.size if form and form.block_size else 0
    return 2 * in_blocks > total
