"""run-op requantize and multiplier."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import click
import numpy as np

from qtool import numerics
from qtool.cli.run_op.files import Variant
from qtool.cli.run_op.report import MOST_LISTED, Computation, finish
from qtool.cli.run_op.values import Given, Numbers, in_rows, refuse_together, subcommand
from qtool.errors import UsageError
from qtool.numerics import requantization
from qtool.numerics.arrays import INT32_MAX, INT32_MIN, LIMITS, Array, Bounds, integers, reals, scales
from qtool.numerics.output_stage import KINDS, STAGE_TYPES
from qtool.numerics.requantization import ROUNDINGS
from qtool.numerics.scaling import Scaling


class _Request(NamedTuple):
    """What both forms of requantize take."""

    acc: Array
    bias: Array | None
    zero_point: int
    dtype: str
    bounds: Bounds | None

    def every_rounding(self, scale: Array) -> dict[str, Variant]:
        """Those that can take these accumulators; most have only 32 bits."""
        variants = {}
        for name in ROUNDINGS:
            with suppress(UsageError):
                codes = numerics.requantize(self.acc, scale, self.zero_point, self.dtype, name, self.bias, self.bounds)
                variants[name] = Variant(codes)
        return variants


@subcommand("requantize", "[ACC]...")
@click.option("--scale", type=Numbers("float32"), metavar="S", help="input scale * weight scale / output scale.")
@click.option("--rounding", type=click.Choice([*ROUNDINGS, "all"]), help="With --scale. Default: double.")
@click.option("--multiplier", type=Numbers("int32"), metavar="M", help="Of Arm's output stage, in place of --scale.")
@click.option("--right-shift", type=Numbers("int32"), metavar="N", help="With --multiplier. Negative shifts left.")
@click.option("--stage", type=click.Choice(KINDS), help="With --multiplier. Default: fixedpoint.")
@click.option("--bias", type=Numbers("int32"), metavar="FILE", help="A file or a list, one entry a channel.")
@click.option("--zero-point", type=Numbers("int32"), metavar="Z", default="0", help="Of the output. Default: 0.")
@click.option("--dtype", type=click.Choice(STAGE_TYPES), default="int8", help="Of the output. Default: int8.")
@click.option("--min", "lowest", type=int, metavar="Q", help="The lowest output code.")
@click.option("--max", "highest", type=int, metavar="Q", help="The highest output code.")
def command(
    given: Given,
    scale: Array | None,
    rounding: str | None,
    multiplier: Array | None,
    right_shift: Array | None,
    stage: str | None,
    bias: Array | None,
    zero_point: Array,
    dtype: str,
    lowest: int | None,
    highest: int | None,
) -> None:
    """Turn accumulators into codes, step by step.

    Scales, multipliers and shifts may be lists or files, with an entry for each channel of the last axis.
    """
    if zero_point.size != 1:
        raise UsageError(f"--zero-point takes one value for all channels, not {zero_point.size}.")
    first, last = LIMITS[dtype]
    bounds = (first if lowest is None else lowest, last if highest is None else highest)
    # The scale stage adds its offset to the accumulator, so that one is no output code.
    offset = integers(zero_point, "int32" if stage == "scale" else dtype, "zero point").item()
    acc = in_rows(given.required("int32"), scale, multiplier, right_shift, bias)
    request = _Request(acc, bias, offset, dtype, bounds)
    if scale is not None:
        refuse_together("--scale", multiplier=multiplier, right_shift=right_shift, stage=stage)
        finish(given, _by_scale(request, scale, rounding or "double"))
    elif multiplier is not None:
        refuse_together("--multiplier", rounding=rounding)
        shift = np.zeros(1, np.int64) if right_shift is None else right_shift
        finish(given, _by_stage(request, stage or "fixedpoint", multiplier, shift))
    else:
        raise UsageError("Give either --scale S, or --multiplier M with --right-shift N.")


def _by_scale(request: _Request, scale: Array, rounding: str) -> Computation:
    acc, bias, zero_point, dtype, bounds = request
    acc = integers(acc, "int32" if acc.dtype == np.int32 else "int64", "accumulator")
    fits_int32 = all(v.min().item() >= INT32_MIN and v.max().item() <= INT32_MAX for v in (acc, bias) if v is not None)
    rule = rounding if rounding != "all" else "double" if fits_int32 else "wide"
    scaling, acc, biases = requantization.prepare(acc, scale, zero_point, dtype, rule, bias, bounds)
    warnings = _overflow_warnings(scaling, acc, biases)
    for name in ROUNDINGS if rounding == "all" else [rule]:
        low, high = ROUNDINGS[name].defined_scales
        if ((scale < low) | (scale >= high)).any():
            defined = f"from {low:.3g} to below {high:.10g}" if low else f"below {high:.10g}"
            origin = ROUNDINGS[name].origin
            warnings.append(f"{origin} defines {name} only for scales {defined}. This extends it, and saturates.")
    if rounding == "all" and not fits_int32:
        warnings.append("Only wide and float64 take values beyond int32.")
    parameters: dict[str, object] = {"scale": scale}
    if scaling.multiplier.dtype.kind == "i" and rounding != "all":
        shift = scaling.shift - 31 if rule in ("double", "up-up") else scaling.shift
        parameters |= {"multiplier": scaling.multiplier, "right shift": shift}
    return Computation(
        "requantize",
        ("rounding", rule),
        parameters | {"zero point": zero_point, "bounds": scaling.bounds},
        {"accumulator": acc} if rounding == "all" else _steps(scaling, acc, biases),
        "clamp",
        Variant(numerics.requantize(acc, scale, zero_point, dtype, rule, bias, bounds)),
        dtype,
        lambda: request.every_rounding(scale),
        side_by_side=rounding == "all",
        warnings=warnings,
    )


def _by_stage(request: _Request, kind: str, multiplier: Array, right_shift: Array) -> Computation:
    stage = numerics.OutputStage(kind, multiplier, right_shift, request.zero_point, request.dtype, request.bounds)
    scaling, acc, biases = stage.prepare(request.acc, request.bias)
    warnings = _overflow_warnings(scaling, acc, biases)
    if (kind, request.dtype) == ("fixedpoint", "int16") and request.zero_point:
        warnings.append("Arm's int16 fixed-point stage ignores the zero point, and so does this. --scale applies it.")
    if scaling.bounds != request.bounds:
        switched_off = "Equal bounds switch the bounds of Arm's scale stage off, and so they do here."
        wrapped = f"A bound is outside {request.dtype}. Arm's kernels may wrap it; here it saturates."
        warnings.append(switched_off if kind == "scale" else wrapped)
    parameters = {"multiplier": multiplier, "right shift": right_shift, "zero point": request.zero_point}
    return Computation(
        "requantize",
        ("stage", kind),
        parameters | {"bounds": scaling.bounds},
        _steps(scaling, acc, biases),
        "clamp",
        Variant(stage.run(acc, request.bias)),
        request.dtype,
        lambda: request._replace(bounds=scaling.bounds).every_rounding(scaling.factor()),
        warnings=warnings,
    )


def _steps(scaling: Scaling, acc: Array, biases: Array) -> dict[str, Array]:
    if acc.size > MOST_LISTED:
        return {"accumulator": acc}
    steps = scaling.steps(acc, biases)
    del steps["clamp"]
    if scaling.rule == "floor":  # The scale stage's offset went in with the bias.
        del steps["offset"]
        return {"plus bias and offset" if name == "plus bias" else name: values for name, values in steps.items()}
    return steps


def _overflow_warnings(scaling: Scaling, acc: Array, biases: Array) -> list[str]:
    total, limit = acc.astype(np.float64) + biases, 2.0 ** (scaling.accumulator_bits - 1)
    counts = {f"sums overflow {scaling.accumulator_bits} bits": (total < -limit) | (total >= limit)}
    if scaling.rule == "floor":
        counts["products overflow 32 bits"] = np.abs(total * scaling.multiplier + 0.5) > 2**31
    elif scaling.rule in ("double", "up_up") and (scaling.shift < 31).any():
        raised = total * 2.0 ** np.clip(31 - scaling.shift, 0, 64)
        counts["left shifts overflow 32 bits"] = np.abs(raised + 0.5) > 2**31
    return [
        f"{found.sum():,} of {acc.size:,} {what}, where the original wraps or is undefined. Nothing wraps here."
        for what, found in counts.items()
        if found.any()
    ]


@subcommand("multiplier", "REAL...")
def multiplier_command(given: Given) -> None:
    """Split a real scale into a multiplier and a shift.

    As TFLite does: real = multiplier / 2**31 * 2**left_shift. Arm's right shift is the negative of that shift.
    Files hold pairs of multiplier and left shift.
    """
    real = scales(reals(given.required("float32"), dtype=np.float64), dtype=np.float64)
    multiplier, left_shift = numerics.quantize_multiplier(real)
    error = np.ldexp(multiplier / real, left_shift - 31) - 1
    after = {"left shift": left_shift, "right shift": -left_shift, "relative error": error.astype(np.float32)}
    warnings = ["TFLite turns a scale below 2**-32 into zero."] if (multiplier == 0).any() else []
    done = Computation(
        "multiplier", ("scheme", "tflite"), {}, {"real": real}, "multiplier", Variant(multiplier), "int32"
    )
    finish(given, done._replace(after=after, warnings=warnings, filed=Variant(np.stack([multiplier, left_shift], -1))))
