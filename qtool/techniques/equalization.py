"""Cross-layer equalization: small channels grow, so that they get more of the codes that all channels share."""

from __future__ import annotations

from collections.abc import Sequence

from qtool.model import Tensor
from qtool.plan.prepared import Prepared
from qtool.runtime.subsets import Subset
from qtool.techniques.technique import Context, Technique
from qtool.transforms.channels.equalize import equalize
from qtool.transforms.layers import input_of, is_layer
from qtool.workloads.calibration.collect import calibrate
from qtool.workloads.calibration.margins import keep_channel_peaks


def _applies(prepared: Prepared) -> bool:
    """With float activations it can still help the weights, if calibration has measured the channels."""
    return prepared.has_integer_activations or bool(prepared.stats.top_k_peaks)


def equalize_channels(prepared: Prepared, context: Context) -> bool:
    per_tensor, keep = (
        prepared.settings.granularity == "per-tensor",
        prepared.given_ranges.keys() | _held_by_grids(prepared),
    )
    _measure_again(prepared, _fused_across_moves(prepared), context.calibration)
    loose = equalize(prepared.model, prepared.stats, keep, per_tensor)
    _measure_again(prepared, loose, context.calibration)
    return True


def _held_by_grids(prepared: Prepared) -> set[Tensor]:
    """A grid outlasts only a factor for all the weights of one scale.

    Int8 weights are not held: they lose less by being rounded again than integer activations gain.
    """
    held = set()
    for op, form in prepared.layers_on_grid().items():
        if form.dtype == "int8":
            continue
        if not (form.per_channel and op.kind == "DEPTHWISE_CONV_2D"):
            held.add(input_of(op))
        if not form.per_channel:
            held.add(op.outputs[0])
    return held


def _fused_across_moves(prepared: Prepared) -> list[Tensor]:
    """A layer that took over an activation from beyond a TRANSPOSE or RESHAPE has lost its channels' extremes."""
    results = (op.outputs[0] for op in prepared.model.operators() if is_layer(op))
    return [tensor for tensor in results if tensor.origin is None and tensor not in prepared.stats.channels]


def _measure_again(prepared: Prepared, tensors: Sequence[Tensor], subsets: Sequence[Subset]) -> None:
    """For tensors whose statistics a transform could not work out. Their margins stay."""
    if not tensors:
        return
    calibration = calibrate(prepared.model, subsets, prepared.settings.threads, detailed=True)
    keep_channel_peaks(calibration)
    for tensor in filter(calibration.stats.ranges.__contains__, tensors):
        prepared.stats.adopt(tensor, calibration.stats)


EQUALIZATION = Technique(
    "equalization", _applies, edit=equalize_channels, ignores_precisions=True, cheap=True, may_clip=True
)
