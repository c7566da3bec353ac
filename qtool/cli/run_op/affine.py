"""run-op quantize, dequantize and params."""

from __future__ import annotations

import click
import numpy as np

from qtool import numerics
from qtool.cli.run_op.files import Variant
from qtool.cli.run_op.report import Computation, finish
from qtool.cli.run_op.values import Given, Numbers, in_rows, refuse_together, subcommand
from qtool.errors import UsageError
from qtool.numerics import DynamicParams, QuantParams
from qtool.numerics.affine import QUANTIZE_ROUNDINGS
from qtool.numerics.arrays import LIMITS, Array, integers, reals, storage
from qtool.numerics.dynamic import SOURCES
from qtool.numerics.params import CODE_TYPES, SCHEMES
from qtool.reports.results.run_op import RuleKey

_dtype = click.option("--dtype", type=click.Choice(CODE_TYPES), default="int8", help="Of the codes. Default: int8.")
_scale = click.option("--scale", type=Numbers("float32"), metavar="S", help="One, or a list or file: one a channel.")
_zero_point = click.option("--zero-point", type=Numbers("int32"), metavar="Z", help="Default: 0 with --scale.")
_axis = click.option("--axis", type=int, metavar="N", help="The axis that holds the channels. Default: the last.")


@subcommand("quantize")
@_scale
@_zero_point
@_dtype
@_axis
@click.option(
    "--rounding",
    type=click.Choice([*QUANTIZE_ROUNDINGS, "all"]),
    default="away",
    help="Default: away, as TFLite's reference kernel.",
)
def quantize_command(
    given: Given, scale: Array | None, zero_point: Array | None, dtype: str, axis: int | None, rounding: str
) -> None:
    """Turn real values into codes.

    Without --scale, the parameters are chosen from the values.
    """
    values = in_rows(reals(given.required("float32")), scale, zero_point)
    params = given_or_chosen(scale, zero_point, values, dtype, axis)
    rule = "away" if rounding == "all" else rounding
    codes = numerics.quantize(values, params, rule)
    done = _quantized("quantize", ("rounding", rule), values, codes, params)._replace(
        variants=lambda: {name: Variant(numerics.quantize(values, params, name)) for name in QUANTIZE_ROUNDINGS},
        side_by_side=rounding == "all",
        warnings=clipping_warnings(values, params),
    )
    finish(given, done)


@subcommand("dequantize", "[CODE]...")
@_scale
@_zero_point
@_dtype
@_axis
def dequantize_command(
    given: Given, scale: Array | None, zero_point: Array | None, dtype: str, axis: int | None
) -> None:
    """Turn codes into real values."""
    if scale is None:
        raise UsageError("dequantize needs --scale: codes alone do not say what they stand for.")
    codes = in_rows(integers(given.required(storage(dtype).name), dtype, "code"), scale, zero_point)
    params = QuantParams(scale, 0 if zero_point is None else zero_point, dtype, axis)
    result = Variant(numerics.dequantize(codes, params))
    finish(
        given, Computation("dequantize", ("source", dtype), _shown(params), {"code": codes}, "value", result, "float32")
    )


@subcommand("params")
@click.option("--scheme", type=click.Choice(SCHEMES), default="tflite", help="Whose rule. Default: tflite.")
@click.option("--symmetric", is_flag=True, help="Put zero in the middle, as for weights.")
@_dtype
@click.option("--axis", type=int, metavar="N", help="Choose for each channel along this axis.")
@click.option("--source", type=click.Choice(SOURCES), help="For xnnpack: the rows' own type. Default: float32.")
def params_command(
    given: Given, scheme: str, symmetric: bool, dtype: str, axis: int | None, source: str | None
) -> None:
    """Choose a scale and a zero point, and quantize with them.

    The xnnpack scheme is dynamic: it treats each row on its own.
    """
    values = reals(given.required("float32"))
    if scheme != "xnnpack":
        refuse_together(f"--scheme {scheme}", source=source)

    def by(name: str) -> tuple[Array, QuantParams | DynamicParams]:
        if name == "xnnpack" and axis is None and not symmetric:
            return numerics.quantize_rows(values, dtype, source or "float32")
        return numerics.quantize_tensor(values, dtype, name, symmetric, axis=axis)

    def others() -> dict[str, Variant]:
        usable = SCHEMES if dtype in ("int8", "uint8") and np.isfinite(values).all() else ()
        return {name: Variant(by(name)[0]) for name in usable}

    codes, params = by(scheme)
    warnings = []
    if isinstance(params, DynamicParams) and not np.isfinite([params.scale, params.multiplier]).all():
        warnings.append("A row's range is too small, too large or NaN for XNNPACK, so its codes carry no information.")
    done = _quantized("params", ("scheme", scheme), values, codes, params)
    finish(given, done._replace(variants=others, warnings=warnings))


def given_or_chosen(
    scale: Array | None, zero_point: Array | None, values: Array, dtype: str, axis: int | None = None
) -> QuantParams:
    """What is missing is chosen to cover the finite values. Wide types are symmetric, as TFLite has them."""
    if scale is not None:
        return QuantParams(scale, 0 if zero_point is None else zero_point, dtype, axis)
    finite = np.where(np.isfinite(values), values, 0)
    if zero_point is None:
        return numerics.quantize_tensor(finite, dtype, symmetric=dtype in ("int16", "int32"), axis=axis)[1]
    zero, (first, last) = integers(zero_point, dtype, "zero point").astype(np.int64), LIMITS[dtype]
    needed = np.maximum(finite.max() / np.maximum(last - zero, 1), -finite.min() / np.maximum(zero - first, 1))
    return QuantParams(np.where(needed > 0, needed, 1), zero, dtype, axis)


def clipping_warnings(values: Array, params: QuantParams) -> list[str]:
    scale, zero_point = params.against(values.shape)
    first, last = LIMITS[params.dtype]
    with np.errstate(all="ignore"):
        codes = values.astype(np.float64) / scale + zero_point
    counts = {
        f"outside what {params.dtype} holds with these parameters, and saturated": (codes < first - 1)
        | (codes > last + 1),
        "NaN, and taken as zero": np.isnan(values),
    }
    return [f"{found.sum():,} of {values.size:,} values were {fate}." for fate, found in counts.items() if found.any()]


def _shown(params: QuantParams | DynamicParams) -> dict[str, Array]:
    shown = {"scale": params.scale, "zero point": params.zero_point}
    return shown | {"multiplier": params.multiplier} if isinstance(params, DynamicParams) else shown


def _quantized(
    operation: str, rule: tuple[RuleKey, str], values: Array, codes: Array, params: QuantParams | DynamicParams
) -> Computation:
    restored = numerics.dequantize(codes, params)
    with np.errstate(all="ignore"):
        after = {"dequantized": restored, "error": restored - values}
    return Computation(
        operation, rule, _shown(params), {"value": values}, "code", Variant(codes), params.dtype, after=after
    )
