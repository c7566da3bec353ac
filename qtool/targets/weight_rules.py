"""Rules on weights and biases."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.model import Tensor
from qtool.targets.activation_rules import XNNPACK_RATIO
from qtool.targets.finding import Finding
from qtool.targets.forms import WeightForm, in_words
from qtool.targets.site import Site, params, scale
from qtool.targets.target import either

_VELA_BIAS_LIMIT = 1 << 40


def stored_form(site: Site, weights: Tensor, precision: str) -> Iterator[Finding]:
    """The other rules presume that this one found nothing."""
    op, form = site.op, WeightForm.of(weights)
    accepted = site.target.accepted_forms(op, precision)
    role = site.record and site.record.weights
    codes = {form.code}
    if role and weights.shape and weights.shape[role.axis(op)] == 1 and not form.block_size:
        codes.add(form._replace(per_channel=True).code)  # one channel has one scale either way
    if site.record and site.record.matrices and precision != "dynamic" and weights.dtype == "int16":
        return  # an integer LSTM's peepholes and SVDF's time weights
    if codes.isdisjoint(accepted):
        words = {"weight-only": "", "dynamic": "dynamic range "}.get(precision, f"{precision} ")
        message = f"{site.target.title} refuses or miscomputes {words}{op.kind} with weights in {in_words(form.code)}"
        remedy = f"Store them as {either([*map(in_words, accepted)])}." if accepted else site.requantize
        yield site.finding("error", "weight-form", message, remedy, weights)
    elif "int" in weights.dtype and not weights.quantization:
        yield site.finding("error", "missing-scale", "these integer weights have no scale", site.requantize, weights)
    elif role and form.per_channel and params(weights).axis != role.axis(op):
        message = f"{op.kind} has its channels on axis {role.axis(op)}, but the scales run along another"
        yield site.finding("error", "weight-axis", message, site.requantize, weights)
    elif not form.symmetric and not weights.dtype.startswith("u") and _ignores_zero_point(site, form):
        message = f"{op.kind} refuses or ignores the zero point of signed weights"
        yield site.finding("error", "weight-zero-point", message, "Quantize them symmetrically.", weights)


def _ignores_zero_point(site: Site, form: WeightForm) -> bool:
    if site.op.kind == "DEQUANTIZE":
        return False
    return "CONV" in site.op.kind or site.precision == "dynamic" or form.per_channel


def bias_rules(site: Site) -> Iterator[Finding]:
    role = site.record and site.record.weights
    bias = site.op.input(role.bias) if role else None
    if bias is None or not site.weights:
        return
    if faults := list(_bias_type(site, bias)):
        yield from faults
    elif bias.quantization and not _has_product_scale(site, bias):
        message = "the kernel takes the bias's scale to be input scale times weight scale, and it is not"
        yield site.finding("error", "bias-scale", message, site.requantize, bias)
    elif site.target.name == "ethos-u" and bias.is_constant and np.abs(bias.array()).max() >= _VELA_BIAS_LIMIT:
        message = "the operator runs on the CPU, because the NPU holds a bias in 40 bits"
        yield site.finding("warning", "cpu-fallback", message, site.requantize, bias, read=True)


def _bias_type(site: Site, bias: Tensor) -> Iterator[Finding]:
    op = site.op
    wanted = "int64" if site.precision == "int16" else "int32"
    if bias.dtype == wanted:
        return
    message, remedy = f"{site.precision} {op.kind} needs an {wanted} bias, not {bias.dtype}", f"Store it as {wanted}."
    misread = op.kind == "DEPTHWISE_CONV_2D" or (op.kind == "TRANSPOSE_CONV" and site.target.name == "tflite-micro")
    if bias.dtype != "int32" or (misread and site.target.name != "ethos-u"):
        yield site.finding("error", "bias-type", message, remedy, bias)
    elif op.options.get("quantized_bias_type") != "int32":
        message = f"an int32 bias of int16 {op.kind} can be misread unless quantized_bias_type says so"
        yield site.finding("warning", "bias-type", message, remedy, bias, read=True)


def _has_product_scale(site: Site, bias: Tensor) -> bool:
    stored, expected = params(bias).scale.ravel(), _product_scale(site)
    if stored.size not in (1, expected.size) and expected.size != 1:
        return False
    return bool((np.abs(stored - expected) <= 0.02 * expected + np.finfo(np.float32).tiny).all())


def _product_scale(site: Site) -> np.typing.NDArray[np.float64]:
    return params(site.weights[0]).scale.ravel().astype(np.float64) * scale(site.inputs[0])


def output_stage(site: Site) -> Iterator[Finding]:
    delegated = site.target.name == "litert" and site.precision != "int16"
    has_stage = site.record and site.record.weights and site.record.weights.bias and site.weights
    if delegated and has_stage and _product_scale(site).max() >= XNNPACK_RATIO * scale(site.outputs[0]):
        message = f"XNNPACK refuses {site.op.kind} once input scale times weight scale is 256 times the output's"
        yield site.finding("error", "scale-ratio", message, "Widen the output's range, with --set-range.")


RULES = (bias_rules, output_stage)
