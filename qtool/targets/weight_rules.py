"""Rules on weights and biases."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.model import Tensor
from qtool.targets.finding import Finding
from qtool.targets.view import OperatorView, params, scale
from qtool.targets.weight_schemes import WeightScheme, in_words
from qtool.text import either


def stored_form(view: OperatorView, weights: Tensor, precision: str) -> Iterator[Finding]:
    """The other rules presume that this one found nothing."""
    op, form = view.op, WeightScheme.of(weights)
    accepted = view.target.accepted_forms(op, precision)
    role = view.record and view.record.weights
    codes = {form.code}
    if role and weights.shape and weights.shape[role.axis(op)] == 1 and not form.block_size:
        codes.add(form._replace(per_channel=True).code)  # one channel has one scale either way
    if view.record and view.record.matrices and precision != "dynamic" and weights.dtype == "int16":
        return  # an integer LSTM's peepholes and SVDF's time weights
    if codes.isdisjoint(accepted):
        words = {"weight-only": "", "dynamic": "dynamic range "}.get(precision, f"{precision} ")
        message = f"{view.target.title} refuses or miscomputes {words}{op.kind} with weights in {in_words(form.code)}"
        remedy = f"Store them as {either([*map(in_words, accepted)])}." if accepted else view.requantize
        yield view.finding("error", "weight-form", message, remedy, weights)
    elif "int" in weights.dtype and not weights.quantization:
        yield view.finding("error", "missing-scale", "these integer weights have no scale", view.requantize, weights)
    elif role and form.per_channel and params(weights).axis != role.axis(op):
        message = f"{op.kind} has its channels on axis {role.axis(op)}, but the scales run along another"
        yield view.finding("error", "weight-axis", message, view.requantize, weights)
    elif not form.symmetric and not weights.dtype.startswith("u") and _ignores_zero_point(view, form):
        message = f"{op.kind} refuses or ignores the zero point of signed weights"
        yield view.finding("error", "weight-zero-point", message, "Quantize them symmetrically.", weights)


def _ignores_zero_point(view: OperatorView, form: WeightScheme) -> bool:
    if view.op.kind == "DEQUANTIZE":
        return False
    return "CONV" in view.op.kind or view.precision == "dynamic" or form.per_channel


def bias_rules(view: OperatorView) -> Iterator[Finding]:
    if (bias := view.bias) is None or not view.weights:
        return
    if faults := list(_bias_type(view, bias)):
        yield from faults
    elif bias.quantization and not _has_product_scale(view, bias):
        message = "the kernel takes the bias's scale to be input scale times weight scale, and it is not"
        yield view.finding("error", "bias-scale", message, view.requantize, bias)
    elif _loses_bias(view, bias):
        message = "a filter's weights are so small that the kernel rounds its multiplier to zero, and loses its bias"
        yield view.finding("error", "scale-ratio", message, view.requantize, bias)


def _bias_type(view: OperatorView, bias: Tensor) -> Iterator[Finding]:
    op = view.op
    wanted = "int64" if view.precision == "int16" else "int32"
    if bias.dtype == wanted:
        return
    message, remedy = f"{view.precision} {op.kind} needs an {wanted} bias, not {bias.dtype}", f"Store it as {wanted}."
    if bias.dtype != "int32" or view.target.misreads_int32_bias(op):
        yield view.finding("error", "bias-type", message, remedy, bias)
    elif op.options.get("quantized_bias_type") != "int32":
        message = f"an int32 bias of int16 {op.kind} can be misread unless quantized_bias_type says so"
        yield view.finding("warning", "bias-type", message, remedy, bias, read=True)


def _has_product_scale(view: OperatorView, bias: Tensor) -> bool:
    stored, expected = params(bias).scale.ravel(), product_scale(view)
    if stored.size not in (1, expected.size) and expected.size != 1:
        return False
    # TensorFlow's converter gives many layers one bias of zeros. Kernels then ask only that it be close to a step.
    is_zero = bias.is_constant and not bias.array().any()
    unit = np.maximum(expected, scale(view.outputs[0])) if is_zero else expected
    return bool((np.abs(stored - expected) <= 0.02 * unit + np.finfo(np.float32).tiny).all())


def _loses_bias(view: OperatorView, bias: Tensor) -> bool:
    """A multiplier this small counts as zero. Only a bias of more than 32 bits is still worth a step then."""
    if bias.dtype != "int64" or not bias.is_constant or not scale(view.outputs[0]):
        return False
    multipliers = np.resize(product_scale(view) / scale(view.outputs[0]), bias.size)
    return bool(((multipliers < 2.0**-32) & (np.abs(bias.array().ravel() * multipliers) >= 1)).any())


def product_scale(view: OperatorView) -> np.typing.NDArray[np.float64]:
    return params(view.weights[0]).scale.ravel().astype(np.float64) * scale(view.inputs[0])
