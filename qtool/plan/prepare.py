"""Makes an equivalent float model that quantizes well."""

from __future__ import annotations

from collections.abc import Mapping, Set
from functools import partial

from qtool.errors import FileError
from qtool.model import Model, Operator, Tensor
from qtool.model.origins import METADATA_KEY, mark_origins
from qtool.operators import Range, Trait, has_trait, record_of
from qtool.options.rules import Choice, Matches, anchor, exact_names, match_rules
from qtool.options.settings import Settings
from qtool.plan.front_end import front_end_choices
from qtool.plan.heads import head_choices, splittable
from qtool.plan.input_shapes import GivenShapes, shapes_to_fix
from qtool.plan.integer_forms import use_integer_forms
from qtool.plan.open_lengths import length_choices
from qtool.plan.prepared import Prepared
from qtool.plan.small_layers import too_slow_for_int4
from qtool.plan.trained_variables import forget_stale_ranges
from qtool.runtime.probe import probe, run_part
from qtool.targets.float16_arithmetic import set_arithmetic
from qtool.transforms.canonicalize.channels_last import use_channels_last
from qtool.transforms.canonicalize.dilate import dilate_convolutions
from qtool.transforms.canonicalize.drop_identities import drop_identities, drop_idle_broadcasts, drop_loop_casts
from qtool.transforms.canonicalize.fix_shapes import fix_shapes, has_open_shapes
from qtool.transforms.canonicalize.fold_constants import fold_constants, is_hybrid
from qtool.transforms.canonicalize.fuse import fuse
from qtool.transforms.canonicalize.infer_shapes import MAX_FOLDED
from qtool.transforms.canonicalize.inline_composites import inline_composites
from qtool.transforms.canonicalize.merge_reshapes import merge_reshapes
from qtool.transforms.canonicalize.narrow_ids import narrow_ids
from qtool.transforms.canonicalize.precompute import fold_indices, fold_tables
from qtool.transforms.canonicalize.reciprocal_roots import use_reciprocal_roots
from qtool.transforms.canonicalize.replace_custom import replace_custom_operators
from qtool.transforms.canonicalize.sequences_as_images import sequences_as_images
from qtool.transforms.canonicalize.sink_weights import sink_weights
from qtool.transforms.canonicalize.size_detections import size_detections
from qtool.transforms.canonicalize.stored_shapes import correct_stored_shapes
from qtool.transforms.canonicalize.tame_masks import tame_masks
from qtool.transforms.canonicalize.trained_clipping import keep_trained_clipping
from qtool.transforms.canonicalize.trained_ranges import has_trained_ranges, take_trained_ranges
from qtool.transforms.canonicalize.trained_weights import fold_trained_weights
from qtool.transforms.canonicalize.zero_padding import pad_pools_with_zeros
from qtool.transforms.channels.rotate import is_rotation
from qtool.transforms.cut import cut_at
from qtool.transforms.editing import prune
from qtool.transforms.joins import delay_joins, unlike_joins
from qtool.transforms.layers import flatten_biases
from qtool.transforms.legalize.float16_limits import fit_float16
from qtool.transforms.legalize.masks_and_ids import legalize_masks_and_ids
from qtool.transforms.legalize.spellings import computed_dense_as_matmuls, legalize
from qtool.transforms.legalize.tile_as_resize import tile_as_resize
from qtool.transforms.legalize.unroll_loops import unroll_loops
from qtool.transforms.legalize.volumes import flatten_volumes
from qtool.transforms.patterns.adaptive_pool import ADAPTIVE_POOL, window_values
from qtool.transforms.patterns.curves import ACTIVATIONS
from qtool.transforms.patterns.idle_guard import IDLE_GUARD
from qtool.transforms.patterns.matcher import Context, replace_patterns
from qtool.transforms.patterns.unit_length import UNIT_LENGTH
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import keeps_values

_PATTERNS = (ADAPTIVE_POOL, UNIT_LENGTH, ACTIVATIONS)  # ahead of those that could lie within them


def plain_float(model: Model, settings: Settings | None = None, input_shapes: GivenShapes | None = None) -> Model:
    """A copy with dense float32 weights. Its float activations are the original's, which ranges files rely on."""
    plain = model.copy()
    mark_origins(plain)
    plain.metadata.pop(METADATA_KEY, None)
    if any(tensor.sparsity for tensor in plain.tensors()):
        from qtool.transforms.canonicalize.densify import densify

        densify(plain)
    fold_trained_weights(plain)
    fold_constants(plain)
    sink_weights(plain)
    replace_custom_operators(plain)
    if settings is None or settings.is_static:
        inline_composites(plain)
    else:
        inline_composites(plain, lambda op: settings.target.operand_fault(op, "float32"))
    if settings and model.format == "circle" and any(_lacks_kernel(op, settings) for op in plain.operators()):
        from qtool.transforms.legalize.lower_circle import lower_circle_operators

        lower_circle_operators(plain)
    if has_open_shapes(plain) and (shapes := shapes_to_fix(plain, input_shapes or {}, settings)) is not None:
        fix_shapes(plain, shapes, probe)
        for graph in plain.graphs:
            graph.tidy()
    correct_stored_shapes(plain, probe)
    if settings and settings.target.static_memory:
        narrow_ids(plain, lambda op: settings.target.operand_fault(op, "float32") is None)
        size_detections(plain)
    if settings and settings.cut_at:
        cut_at(plain, settings.cut_at, model)
    return plain


def is_unchanged(plain: Model, original: Model) -> bool:
    """Whether `plain_float` found nothing to do, so that the original's file can stand in for its result."""

    def outline(model: Model) -> list[object]:
        tensors = [(tensor.data, tensor.dtype, tensor.declared_shape) for tensor in model.tensors()]
        ports = [[tensor.name for tensor in graph.outputs] for graph in model.graphs]
        return [tensors, ports, [op.kind for op in model.operators()]]

    return outline(plain) == outline(original)


def _lacks_kernel(op: Operator, settings: Settings) -> bool:
    """Circle's own operators stay whole wherever the target can run them."""
    return has_trait(op, Trait.CIRCLE_ONLY) and settings.target.refusal(op, "float32") is not None


def require_something_to_quantize(model: Model, static: bool, can_be_static: bool = True) -> None:
    """A model counts as quantized when its layers are, even if a few other operators stayed float."""
    if not any(tensor.quantization for tensor in model.tensors()) or has_trained_ranges(model):
        return
    working = [op for op in model.operators() if op.kind not in ("QUANTIZE", "DEQUANTIZE")]
    weighted = [op for op in working if record_of(op).is_layer and not is_rotation(op)]
    floating = [op for op in weighted or working if any(tensor.dtype == "float32" for tensor in op.outputs)]
    unpacked = {op.outputs[0] for op in model.operators() if _unpacks_integers(op)}
    if not floating:
        raise FileError(model.path, "this model is already quantized", "Quantize the float model that it came from.")
    if not static and all(is_hybrid(op) or unpacked.intersection(op.operands) for op in floating):
        can_be_static &= not any(map(is_rotation, working))  # it would stay, and lose more than the float model does
        other = ", or add --calibration DATA to make it full integer" if can_be_static else ""
        raise FileError(model.path, "this model's weights are already quantized", f"Start from the float model{other}.")


def _unpacks_integers(op: Operator) -> bool:
    return op.kind == "DEQUANTIZE" and op.operand(0).is_constant and op.operand(0).quantization is not None


def prepare(model: Model, settings: Settings, stats: Statistics, matches: Matches) -> Prepared:
    """Applies the transforms that need nothing but the ranges, to `model` itself."""
    target, stats = settings.target, stats.copy()
    precision = settings.mode if settings.is_static else "float32"
    trained = _trained_ranges(model, stats, matches, precision) if settings.is_static else {}
    wide = {key: choice for graph in model.graphs for key, choice in front_end_choices(graph, settings).items()}
    matches = Matches(wide | matches.choices, trained | matches.ranges, {*matches.keep, *trained, *wide})
    _cover_unread_results(model, stats)
    if settings.is_static and (target.calls_any_signature or not target.static_memory):
        forget_stale_ranges(model, stats)

    lowering = target.lowering(settings.mode, stats)

    def takes(op: Operator) -> bool:
        return op.outputs[0] not in matches.choices and lowering.takes(op)

    def takes_unchanged(op: Operator) -> bool:
        return op.outputs[0] not in matches.choices and target.accelerates(op, precision)

    def runs(op: Operator) -> bool:
        return target.refusal(op, "float32") is None

    wants_integers, approximations = settings.is_static and not settings.costs, []
    takes_float = partial(target.accelerates, precision="float32")
    context = Context(
        stats, precision, wants_integers, wants_integers or target.needs_ranges, takes, takes_float, run_part
    )
    found_rules = [rule for rule in settings.rules if rule.found]
    named = exact_names(found_rules, model)
    flatten_biases(model)
    drop_loop_casts(model, matches.keep)
    _follow_steps(matches, unroll_loops(model, stats, runs, probe))
    stays_integer = wants_integers or (settings.is_static and settings.keeps_layers)
    fold_tables(model, probe, matches.keep, (stays_integer or target.static_memory) and not settings.max_bytes)
    kept_float = {tensor for tensor, choice in matches.choices.items() if choice.precision == "float32"}
    for graph in model.graphs:
        # An adaptive pool is recognized only once its indices and masks are constants, and then they go.
        pooled = max(map(window_values, graph.operators), default=0)
        fold_indices(graph, probe, runs, max(MAX_FOLDED, pooled), may_grow=bool(pooled) or target.static_memory)
        replace_patterns(graph, [IDLE_GUARD], context, matches.keep)
        merge_reshapes(graph, matches.keep)
        drop_idle_broadcasts(graph, matches.keep)
        use_channels_last(graph, stats, matches.keep, set(named.values()))
        drop_identities(graph, matches.keep)
        approximations += replace_patterns(graph, _PATTERNS, context, matches.keep)
        sequences_as_images(graph, stats, matches.keep, set(named.values()))
        use_reciprocal_roots(graph, stats, lambda op: runs(op) or takes(op), matches.keep, wants_integers)
        _follow_steps(matches, flatten_volumes(graph, stats, kept_float))
        computed_dense_as_matmuls(graph, lambda op: target.refusal(op, precision) is None, matches.keep)
        pad_pools_with_zeros(graph)
        dilate_convolutions(graph, matches.keep)
        if target.static_memory:
            legalize_masks_and_ids(graph, stats, runs)
        tile_as_resize(graph, stats, takes_unchanged, matches.keep)
        legalize(graph, stats, takes, improve=settings.is_static)
    if settings.is_static:
        fuse(model, stats, matches.keep)
        use_integer_forms(model, settings, stats, matches)
    choices, split = dict(matches.choices), _delay_joins(model, settings, stats, matches.keep)
    for graph in model.graphs:
        if settings.is_static:
            tame_masks(graph, stats, matches.keep)
        known = set(graph.tensors)
        target.lower(graph, settings.mode, stats, matches.keep)
        for op in reversed(graph.operators):  # a rule for an operator holds for all that stand in for it
            if choice := next((choices[tensor] for tensor in op.outputs if tensor in choices), None):
                choices |= {tensor: choice for tensor in op.operands if not (tensor in known or tensor.is_constant)}
    for graph in model.entry_graphs():
        for key, choice in (length_choices(graph, settings) | head_choices(graph, settings, stats)).items():
            if not (asked := choices.get(key, Choice())).precision:
                choices[key] = asked.updated(choice)
    # A recipe from an earlier release may name the steps of what is now one operator. Its result has a rule too.
    gone = named.keys() - exact_names(found_rules, model).keys()
    for key, found in match_rules(model, [rule for rule in found_rules if rule.tensor not in gone]).choices.items():
        choices[key] = choices.get(key, Choice()).updated(found)
    for graph in model.graphs:  # XNNPACK skips what no output needs, so that has no range; a rule may still name it
        prune(graph)
    for key in (op.outputs[0] for op in too_slow_for_int4(model, settings)):
        if not (asked := choices.get(key, Choice())).weights:
            choices[key] = asked._replace(weights="int8")
    _free_averages(model, matches.ranges, trained)
    prepared = Prepared(model, settings, stats, choices, matches.ranges, approximations=approximations, split=split)
    use_arithmetic(prepared)
    return prepared


def use_arithmetic(prepared: Prepared) -> None:
    """Marks the model for the target's arithmetic, and legalizes what float16 could not hold."""
    if costs := prepared.settings.target.costs:
        set_arithmetic(prepared.model, costs.arithmetic)
        for graph in prepared.model.graphs if costs.arithmetic == "float16" else ():
            fit_float16(graph, prepared.stats, {*prepared.choices, *prepared.given_ranges})
        prepared.anchors = list(map(anchor, prepared.model.operators()))  # the search counts the new operators too


def _delay_joins(model: Model, settings: Settings, stats: Statistics, keep: Set[Tensor]) -> list[Tensor]:
    """Returns the outputs that are to be split."""
    split = []
    for graph in model.entry_graphs() if settings.is_static or settings.split_outputs else ():
        joins, readers = unlike_joins(graph, stats, settings.mode, settings.split_outputs), graph.consumers()
        # A PACK that ends the graph is as late as it can be, and would only become several operators.
        joins = [op for op in joins if settings.split_outputs or op.kind != "PACK" or readers[op.outputs[0]]]
        joined = delay_joins(graph, joins, stats, keep)
        split += splittable(graph, joined) if settings.split_outputs else []
    return split


def _trained_ranges(model: Model, stats: Statistics, matches: Matches, mode: str) -> dict[Tensor, Range]:
    """What was asked for an operator holds for what clips its result, and still holds if that result is replaced."""
    asked = {op: matches.choices[key] for op in model.operators() if (key := anchor(op)) in matches.choices}
    clips = keep_trained_clipping(model, stats, lambda tensor: matches.choices.get(tensor, Choice()).precision or mode)
    asked |= {op: matches.choices[tensor] for op, tensor in clips.items() if tensor in matches.choices}
    trained = take_trained_ranges(model, stats)
    matches.choices.update({op.outputs[0]: choice for op, choice in asked.items() if op.outputs})
    return trained


def _free_averages(model: Model, ranges: dict[Tensor, Range], trained: Mapping[Tensor, Range]) -> None:
    """A pool has one range for both sides, and the narrower one that its averages were trained to would clip."""
    for op in model.operators():
        for tensor in op.outputs if has_trait(op, Trait.AVERAGES) else ():
            if tensor in trained and ranges[tensor] == trained[tensor]:
                del ranges[tensor]


def _cover_unread_results(model: Model, stats: Statistics) -> None:
    """XNNPACK does not write the parts of a SPLIT that nothing reads, so calibration may not have seen them."""
    for graph in model.graphs:
        for op in graph.operators:
            if len(op.outputs) > 1 and keeps_values(op):
                seen = next((stats.ranges[tensor] for tensor in op.outputs if tensor in stats.ranges), None)
                for tensor in op.outputs:
                    if tensor.dtype == "float32" and tensor not in stats.ranges:
                        stats.set_range(tensor, seen)


def _follow_steps(matches: Matches, sources: Mapping[Tensor, Tensor]) -> None:
    """What the user asked for a tensor holds for those that stand in for it, such as the steps of a loop."""
    for step, source in sources.items():
        if source in matches.choices:
            matches.choices[step] = matches.choices[source]
        if source in matches.ranges:
            matches.ranges[step] = matches.ranges[source]
        if source in matches.keep:
            matches.keep.add(step)
