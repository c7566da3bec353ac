"""run-op saturate."""

from __future__ import annotations

import click

from qtool import numerics
from qtool.cli.run_op.files import Variant
from qtool.cli.run_op.report import Computation, finish
from qtool.cli.run_op.values import Given, subcommand
from qtool.numerics.arrays import reals
from qtool.numerics.conversion import SATURATE_TYPES


@subcommand("saturate")
@click.option("--dtype", type=click.Choice(SATURATE_TYPES), default="int8", help="The target. Default: int8.")
def command(given: Given, dtype: str) -> None:
    """Convert as oneDNN's saturate and round does.

    Integers are taken exactly; if any value is real, all are taken as float32.
    """
    values = given.required("float32")
    values = reals(values) if values.dtype.kind == "f" else values
    result = Variant(numerics.saturate(values, dtype))
    finish(
        given, Computation("saturate", ("source", values.dtype.name), {}, {"value": values}, "result", result, dtype)
    )
