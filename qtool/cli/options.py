"""Flags that several commands share, and checks of the paths that they are given."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import click

from qtool import runtime
from qtool.errors import UsageError
from qtool.evaluation.tasks import TASKS
from qtool.targets.cpus import CPU_NAMES

if TYPE_CHECKING:
    from qtool.formats.output import Kind, PathLike

Command = TypeVar("Command", bound=Callable[..., Any])

RUNTIMES = click.Choice(list(runtime.RUNTIMES), case_sensitive=False)


class Bytes(click.IntRange):
    name = "number of bytes, such as 30000"


threads_option = click.option(
    "--threads", type=click.IntRange(1), metavar="N", help="[default: every core that it may use]"
)
converter_option = click.option(
    "--converter", metavar="PROGRAM", help="The onnx2tf that converts an ONNX model.  [default: the one on PATH]"
)
cpu_option = click.option(
    "--cpu",
    type=click.Choice(CPU_NAMES, case_sensitive=False),
    metavar="NAME",
    help=f"Whose costs count: {', '.join(CPU_NAMES)}.  [default: generic]",
)
runner_option = click.option(
    "--runner", metavar="COMMAND", help="Run the quantized model with this command, as on a board or a simulator."
)


def report_options(command: Command) -> Command:
    """Adds --json, passed as `as_json`, and --debug."""
    command = click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks and native output.")(
        command
    )
    return click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")(command)


def require_outputs(outputs: Sequence[tuple[PathLike | None, Kind]], *inputs: object) -> None:
    """Fails ahead of the work if a file cannot be written, or would replace another. `inputs` are paths or DATA."""
    from qtool.data.inventory import files_of, paths_in
    from qtool.formats.output import is_same_file, require_writable

    given = [(path, kind) for path, kind in outputs if path is not None]
    for (first, _), (second, _) in itertools.combinations(given, 2):
        if is_same_file(first, second):
            raise UsageError(f"Two of the files to write have the same path, {first}. Give each its own.")
    for path, kind in given:
        may_be_sample = kind.may_be_data and os.path.exists(path)
        require_writable(path, *(files_of(inputs) if may_be_sample else paths_in(inputs)), kind=kind)


def is_model_file(path: str) -> bool:
    """By the identifier alone, which needs none of the heavy imports."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(8)[4:] in (b"TFL3", b"CIR0")
    return False


class _Numbers(click.ParamType):  # type: ignore[type-arg]
    name = "numbers"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            return tuple(float(part) for part in value.strip("[]() ").split(","))
        except ValueError:
            self.fail(f"{value!r} is not a number, or numbers between commas such as 123.7,116.3,103.5.", param, ctx)


def _pairs(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    pairs = tuple(value.rpartition("=")[::2] for value in values)
    for value, pair in zip(values, pairs, strict=True):
        if not all(pair):
            raise click.BadParameter(f"{value!r} is not of the form {param.metavar}.")
    return pairs


def _shapes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    try:
        pairs = _pairs(ctx, param, values)
        return {name: tuple(map(int, shape.strip("[]() ").replace("x", ",").split(","))) for name, shape in pairs}
    except ValueError:
        raise click.BadParameter("a shape is whole numbers between commas, as in NAME=1,224,224,3.") from None


input_shape_option = click.option(
    "--input-shape",
    "input_shapes",
    multiple=True,
    metavar="NAME=1,H,W,C",
    callback=_shapes,
    help="Fix the shape of a dynamic input.",
)

_DATA_FLAGS = (
    click.option("--samples", type=click.IntRange(1), metavar="N", help="Use only N samples, from all over the data."),
    input_shape_option,
    click.option("--mean", type=_Numbers(), metavar="M[,M,M]", help="Images become (pixel - mean) / std, on 0..255."),
    click.option("--std", type=_Numbers(), metavar="S[,S,S]", help="See --mean. Both default to the model's metadata."),
    click.option(
        "--resize",
        type=click.Choice(["stretch", "crop", "letterbox"], case_sensitive=False),
        help="How images get the input's size.  [default: crop]",
    ),
    click.option("--bgr", is_flag=True, help="The model takes blue, green, red."),
    click.option("--sample-rate", type=int, metavar="HZ", help="Clips are resampled to it.  [default: the metadata's]"),
    click.option("--tokenizer", metavar="FILE", help="Turns text into the model's tokens. A bundle has its own."),
    click.option(
        "--state",
        multiple=True,
        metavar="OUT=IN",
        callback=_pairs,
        help="Feed that output back as that input; * pairs many.",
    ),
    click.option("--sequence", is_flag=True, help="Each DATA is consecutive steps, so the model's variables persist."),
)


def data_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags that go with DATA, passed as one argument `data_options`."""

    @functools.wraps(command)
    def gathered(*arguments: Any, **flags: Any) -> Any:
        from qtool.data import DataOptions

        options = DataOptions(**{name: flags.pop(name) for name in DataOptions._fields})
        options.validate()
        return command(*arguments, data_options=options, **flags)

    return functools.reduce(lambda decorated, flag: flag(decorated), reversed(_DATA_FLAGS), gathered)


def _goals(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    try:
        return {name.strip(): float(value) for name, value in _pairs(ctx, param, values)}
    except ValueError:
        raise click.BadParameter("a goal is a figure's name and a number, as in agreement=99.") from None


def task_options(command: Command) -> Command:
    """Adds the flags that say what the model is for."""
    kind = click.Choice(list(TASKS), case_sensitive=False)
    flags = (
        click.option("--task", type=kind, help="What the model does, to measure it by that."),
        click.option(
            "--logits",
            multiple=True,
            metavar="OUTPUT[=sigmoid|softmax]",
            help="You read this output (a name or an index) through that function.",
        ),
        click.option("--ignore-output", multiple=True, metavar="GLOB", help="Do not judge these outputs."),
    )
    return functools.reduce(lambda decorated, flag: flag(decorated), reversed(flags), command)


labels_option = click.option(
    "--labels", metavar="PATH", help="The truth: classes, their folders, COCO JSON, YOLO text files, or masks."
)


def _figure_names(ctx: click.Context, param: click.Parameter, incomplete: str) -> list[str]:
    tasks = [ctx.params["task"]] if ctx.params.get("task") else TASKS
    return sorted({f"{name}=" for task in tasks for name in TASKS[task].figures if name.startswith(incomplete)})


goal_option = click.option(
    "--goal",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_goals,
    shell_complete=_figure_names,
    help="A figure of the task to reach, or exit 1.",
)
