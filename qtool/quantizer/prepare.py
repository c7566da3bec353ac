"""Makes an equivalent float model that quantizes well."""

from __future__ import annotations

from qtool.errors import FileError
from qtool.model import Model, Operator
from qtool.model.origins import METADATA_KEY, mark_origins
from qtool.operators import Trait, has_trait, record_of
from qtool.quantizer.options.rules import Matches, match_rules
from qtool.quantizer.options.settings import Settings
from qtool.quantizer.plan.integer_forms import use_integer_forms
from qtool.quantizer.prepared import Prepared
from qtool.transforms.canonicalize.fold_constants import fold_constants, is_hybrid
from qtool.transforms.canonicalize.fuse import fuse
from qtool.transforms.canonicalize.inline_composites import inline_composites
from qtool.transforms.canonicalize.replace_custom import replace_custom_operators
from qtool.transforms.canonicalize.tame_masks import tame_masks
from qtool.transforms.cut import cut_at
from qtool.transforms.respell.spellings import respell
from qtool.transforms.statistics import Statistics


def plain_float(model: Model, settings: Settings | None = None) -> Model:
    """A copy with dense float32 weights. Its activations are the original's, which ranges files rely on."""
    plain = model.copy()
    mark_origins(plain)
    plain.metadata.pop(METADATA_KEY, None)
    if any(tensor.sparsity for tensor in plain.tensors()):
        from qtool.transforms.canonicalize.densify import densify

        densify(plain)
    fold_constants(plain)
    replace_custom_operators(plain)
    if settings is None or settings.is_static:
        inline_composites(plain)
    if settings and model.format == "circle" and any(_lacks_kernel(op, settings) for op in plain.operators()):
        from qtool.transforms.respell.lower_circle import lower_circle_operators

        lower_circle_operators(plain)
    if settings and settings.cut_at:
        cut_at(plain, settings.cut_at)
    return plain


def is_unchanged(plain: Model, original: Model) -> bool:
    """Whether `plain_float` found nothing to do, so that the original's file can stand in for its result."""

    def outline(model: Model) -> list[object]:
        tensors = [(tensor.data, tensor.dtype) for tensor in model.tensors()]
        ports = [[tensor.name for tensor in graph.outputs] for graph in model.graphs]
        return [tensors, ports, [op.kind for op in model.operators()]]

    return outline(plain) == outline(original)


def _lacks_kernel(op: Operator, settings: Settings) -> bool:
    """Circle's own operators stay whole wherever the target can run them."""
    return has_trait(op, Trait.CIRCLE_ONLY) and settings.target.refusal(op, "float32") is not None


def require_something_to_quantize(model: Model, static: bool) -> None:
    """A model counts as quantized when its layers are, even if a few other operators stayed float."""
    if not any(tensor.quantization for tensor in model.tensors()):
        return
    working = [op for op in model.operators() if op.kind not in ("QUANTIZE", "DEQUANTIZE")]
    weighted = [op for op in working if record_of(op).is_layer]
    floating = [op for op in weighted or working if any(tensor.dtype == "float32" for tensor in op.outputs)]
    unpacked = {op.outputs[0] for op in model.operators() if _unpacks_integers(op)}
    if not floating:
        raise FileError(model.path, "this model is already quantized", "Quantize the float model that it came from.")
    if not static and all(is_hybrid(op) or unpacked.intersection(op.operands) for op in floating):
        remedy = "Start from the float model, or add --calibration DATA to make it full integer."
        raise FileError(model.path, "this model's weights are already quantized", remedy)


def _unpacks_integers(op: Operator) -> bool:
    return op.kind == "DEQUANTIZE" and op.operand(0).is_constant and op.operand(0).quantization is not None


def prepare(model: Model, settings: Settings, stats: Statistics, matches: Matches) -> Prepared:
    """Applies the transforms that need nothing but the ranges, to `model` itself."""
    target, stats = settings.target, stats.copy()
    precision = settings.mode if settings.is_static else "float32"

    def accepts(op: Operator) -> bool:
        return op.outputs[0] not in matches.choices and target.refusal(op, precision) is None

    for graph in model.graphs:
        respell(graph, stats, accepts, improve=settings.is_static)
    if settings.is_static:
        fuse(model, stats, matches.keep)
        use_integer_forms(model, settings, stats, matches)
    for graph in model.graphs:
        if settings.is_static:
            tame_masks(graph, stats, matches.keep)
        target.lower(graph, settings.mode, stats, matches.keep)
    choices = dict(matches.choices)
    for key, found in match_rules(model, [rule for rule in settings.rules if rule.found]).choices.items():
        choices[key] = choices.get(key, found)._replace(precision=found.precision, reason=found.reason)
    return Prepared(model, settings, stats, choices, matches.ranges)
