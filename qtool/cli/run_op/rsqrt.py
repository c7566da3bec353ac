"""run-op rsqrt."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click
import numpy as np

from qtool import numerics
from qtool.cli.run_op.affine import clipping_warnings, given_or_chosen
from qtool.cli.run_op.files import Variant
from qtool.cli.run_op.report import Computation, finish
from qtool.cli.run_op.values import Given, Numbers, in_rows, note_input, refuse_together, subcommand
from qtool.errors import FileError, UsageError
from qtool.numerics import QuantParams
from qtool.numerics.arrays import LIMITS, Array, integers, reals
from qtool.numerics.reciprocal_root import RUNTIMES, fails_below_zero, refusal

if TYPE_CHECKING:
    from qtool.model import Model, Operator, Tensor

EXAMPLE = [0.3, 0.5, 1, 2, 3, 5]


class _Port(NamedTuple):
    """What is known of the input's or the output's parameters."""

    scale: Array | None = None
    zero_point: Array | None = None
    axis: int | None = None

    @property
    def is_given(self) -> bool:
        return self.scale is not None or self.zero_point is not None

    def params(self, values: Array, dtype: str) -> QuantParams:
        """A model's axis holds only for values that have it; typed lists have their channels last."""
        axis = self.axis if self.axis is not None and values.ndim > max(self.axis, 2) else None
        return given_or_chosen(self.scale, self.zero_point, values, dtype, axis)


@subcommand("rsqrt")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "int8", "int16"]),
    help="Default: float32, or int8 with parameters or codes.",
)
@click.option(
    "--runtime",
    type=click.Choice([*RUNTIMES, "all"]),
    help="Default: litert, or onert-micro for a Circle model.",
)
@click.option("--codes", "as_codes", is_flag=True, help="The values are input codes, not real numbers.")
@click.option("--input-scale", type=Numbers("float32"), metavar="S", help="One, or a list or file: one a channel.")
@click.option("--input-zero-point", type=Numbers("int32"), metavar="Z", help="Default: 0 with --input-scale.")
@click.option("--output-scale", type=Numbers("float32"), metavar="S", help="One, or a list or file: one a channel.")
@click.option("--output-zero-point", type=Numbers("int32"), metavar="Z", help="Default: 0 with --output-scale.")
@click.option("--model", type=click.Path(path_type=Path), metavar="FILE", help="Take an RSQRT's parameters from here.")
@click.option("--op", metavar="NAME|INDEX", help="Which RSQRT, if the model has several.")
def command(
    given: Given,
    dtype: str | None,
    runtime: str | None,
    as_codes: bool,
    model: Path | None,
    op: str | None,
    **flags: Array,
) -> None:
    """Compute 1 / sqrt(x) as each runtime does.

    Typed values and float files are real numbers; integer files are codes. Parameters that are not given are chosen
    from the values. With parameters and no values it gives the whole table, and with nothing an example.
    """
    source = _Port(flags["input_scale"], flags["input_zero_point"])
    target = _Port(flags["output_scale"], flags["output_zero_point"])
    default_runtime, origin = "litert", {}
    if model:
        refuse_together("--model", **flags)
        loaded, operator = _operator_of(note_input(model), op)
        dtype, source, target = _ports_of(loaded, operator, dtype)
        default_runtime = "onert-micro" if loaded.format == "circle" else "litert"
        origin = {"operator": operator.name}
    elif op is not None:
        raise UsageError("--op needs --model.")

    has_codes = as_codes or source.is_given or target.is_given
    if dtype == "float32" and has_codes:
        raise UsageError("float32 rsqrt takes neither codes nor quantization parameters. Use --dtype int8 or int16.")
    values = given.optional(dtype or ("int8" if has_codes else "float32"))
    if given.file and values is not None and values.dtype.kind in "iu" and dtype != "float32":
        # Whole numbers in a text file cannot be codes unless there is a scale to read them by.
        as_codes = as_codes or source.scale is not None or values.dtype != np.int64
        dtype = dtype or ("int16" if values.dtype == np.int16 else None)
    example = values is None and not (dtype or has_codes)
    dtype = dtype or ("int8" if has_codes or as_codes or example else "float32")

    runtime = runtime or ("all" if example else default_runtime)
    if dtype == "float32":
        done = _of_reals(reals(EXAMPLE if values is None else values), "litert" if runtime == "all" else runtime)
    else:
        done = _of_codes(values, as_codes, source, target, dtype, runtime, default_runtime)
    finish(given, done._replace(parameters={**origin, **done.parameters}, side_by_side=runtime == "all"))
    if example and not given.as_json:
        click.echo("This is an example. For your own values: qtool run-op rsqrt 2 9 --dtype int8")


def _of_reals(values: Array, runtime: str) -> Computation:
    def variants() -> dict[str, Variant]:
        return {name: Variant(numerics.rsqrt(values, runtime=name)) for name in RUNTIMES}

    result = Variant(numerics.rsqrt(values, runtime=runtime))
    return Computation("rsqrt", ("runtime", runtime), {}, {"value": values}, "result", result, "float32", variants)


def _of_codes(
    values: Array | None, as_codes: bool, source: _Port, target: _Port, dtype: str, runtime: str, default: str
) -> Computation:
    columns, inputs, warnings = _input_codes(values, as_codes, source, target, dtype)
    codes, whole_table = columns["input code"], values is None and source.scale is not None
    held = numerics.dequantize(codes, inputs)
    outputs = target.params(np.where(held > 0, numerics.rsqrt(held), 0), dtype)
    zero_point = inputs.against(codes.shape)[1].astype(dtype)

    def tolerant(name: str) -> Variant:
        fails = (codes < zero_point) & fails_below_zero(name)
        results = numerics.rsqrt(np.where(fails, zero_point, codes), inputs, outputs, name)
        return Variant(np.where(fails, 0, results), fails)

    def variants() -> dict[str, Variant]:
        return {name: tolerant(name) for name in RUNTIMES if not refusal(name, inputs, outputs)}

    rule = runtime if runtime != "all" else "litert" if refusal(default, inputs, outputs) else default
    strict = runtime != "all" and not whole_table
    result = Variant(numerics.rsqrt(codes, inputs, outputs, rule)) if strict else tolerant(rule)
    if result.fails.any():
        count = f"{result.fails.sum():,} of {codes.size:,}"
        warnings.append(f"{count} inputs are negative, where {rule} fails. In a file, their results are 0.")
    if runtime == "all":
        warnings += filter(None, (refusal(name, inputs, outputs) for name in RUNTIMES))
    parameters = {"input scale": inputs.scale, "input zero point": inputs.zero_point}
    parameters |= {"output scale": outputs.scale, "output zero point": outputs.zero_point}
    after = {"dequantized": np.where(result.fails, np.nan, numerics.dequantize(result.values, outputs))}
    after["true rsqrt"] = numerics.rsqrt(columns["value"], runtime="exact")
    done = Computation("rsqrt", ("runtime", rule), parameters, columns, "output code", result, dtype, variants)
    return done._replace(after=after, warnings=warnings, whole_table=whole_table)


def _input_codes(
    values: Array | None, as_codes: bool, source: _Port, target: _Port, dtype: str
) -> tuple[dict[str, Array], QuantParams, list[str]]:
    """The columns "value" and "input code", the input's parameters, and warnings."""
    per_channel = [source.scale, source.zero_point, target.scale, target.zero_point]
    if source.scale is None and (as_codes or (values is None and (source.is_given or target.is_given))):
        raise UsageError("Input codes need --input-scale or --model, which say what they stand for.")
    if values is None and source.scale is not None:
        channels = max(parameter.size for parameter in per_channel if parameter is not None)
        values, as_codes = np.arange(LIMITS[dtype][0], LIMITS[dtype][1] + 1).repeat(channels), True
    values = in_rows(np.array(EXAMPLE) if values is None else values, *per_channel)
    if as_codes:
        codes, params = integers(values, dtype, "input code"), source.params(values, dtype)
        return {"input code": codes, "value": numerics.dequantize(codes, params)}, params, []
    values = reals(values)
    params = source.params(values, dtype)
    return {"value": values, "input code": numerics.quantize(values, params)}, params, clipping_warnings(values, params)


def _operator_of(path: Path, wanted: str | None) -> tuple[Model, Operator]:
    from qtool.formats import load

    model = load(path)
    found = [(index, op) for graph in model.graphs for index, op in enumerate(graph.operators) if op.kind == "RSQRT"]
    if not found:
        raise FileError(path, "has no RSQRT operator", "Give the parameters with --input-scale and --output-scale.")
    named = [op for _, op in found if wanted in (None, op.name)] or [op for index, op in found if wanted == str(index)]
    if not named or (wanted is None and len(named) > 1):
        cause = f"has {len(found)} RSQRT operators" if named else f"has no RSQRT operator {wanted!r}"
        listing = (f"  {index}  {op.name}" for index, op in found[:20])
        raise UsageError(f"{path} {cause}. Choose with --op, by index or name:", *listing)
    return model, named[0]


def _ports_of(model: Model, operator: Operator, dtype: str | None) -> tuple[str, _Port, _Port]:
    source, target = operator.operand(0), operator.outputs[0]
    if source.dtype != target.dtype or source.dtype not in ("float32", "int8", "int16"):
        cause = f"its RSQRT {operator.name!r} turns {source.dtype} into {target.dtype}"
        raise FileError(model.path, cause, "run-op rsqrt computes float32, int8 and int16.")
    if dtype not in (None, source.dtype):
        raise UsageError(f"--dtype is {dtype}, but the RSQRT of {model.path} is {source.dtype}.")

    def port(tensor: Tensor) -> _Port:
        if tensor.dtype == "float32":
            return _Port()
        if not tensor.quantization:
            raise FileError(model.path, f"its tensor {tensor.name!r} has no scale", "Give a quantized model.")
        scale, zero_point, axis, _ = tensor.quantization
        return _Port(scale, zero_point, axis)

    return source.dtype, port(source), port(target)
