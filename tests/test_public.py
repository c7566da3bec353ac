"""What users' scripts rely on. A line may be added to stored/public.txt; none may leave it.

`python -m tests.test_public` adds the lines for what is new.
"""

import inspect
import json

import click
import pytest

import qtool
from qtool import numerics
from qtool.cli import main
from tests.support.paths import ROOT, SAMPLES

STORED = ROOT / "tests/stored"
PROMISES = STORED / "public.txt"
INTERNAL = ("against", "prepare")  # methods that the manual leaves out
MODEL, DATA = SAMPLES / "digits.tflite", SAMPLES / "digits_calibration.npy"


def command_lines(command, words):
    context = click.Context(command)
    yield words
    arguments = (each for each in command.params if isinstance(each, click.Argument) and each.expose_value)
    for position, argument in enumerate(arguments):
        yield f"{words} argument {position} is {'required' if argument.required else 'optional'}"
    for option in (each for each in command.params if isinstance(each, click.Option)):
        yield from (f"{words} {flag}" for flag in option.opts)
        yield from (f"{words} {max(option.opts, key=len)} {choice}" for choice in getattr(option.type, "choices", ()))
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from command_lines(command.get_command(context, name), f"{words} {name}")


def json_keys(node, path):
    """Each key that a schema describes or requires, by its path. A shared definition goes under its own name."""
    if isinstance(node, list):
        for item in node:
            yield from json_keys(item, path)
    elif isinstance(node, dict):
        yield from (f"{path}.{key}" for key in (*node.get("properties", ()), *node.get("required", ())))
        for keyword, value in node.items():
            if keyword in ("properties", "$defs"):
                for key, inner in value.items():
                    yield from json_keys(inner, f"{path}{'.' if keyword == 'properties' else '#'}{key}")
            else:
                yield from json_keys(value, path)


def python_names(module):
    for name in module.__all__:
        value, path = getattr(module, name), f"python {module.__name__}.{name}"
        yield path
        if value is qtool.Model or (inspect.isclass(value) and issubclass(value, Exception)):
            continue  # users pass these on or catch them, and make none
        for position, parameter in enumerate(inspect.signature(value).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{path}({position}: {parameter.name})"
            elif parameter.kind is parameter.KEYWORD_ONLY:
                yield f"{path}({parameter.name}=)"
        if inspect.isclass(value):
            yield from (
                f"{path}.{member}" for member in vars(value) if not member.startswith("_") and member not in INTERNAL
            )


def interface():
    lines = {*command_lines(main.cli, "qtool"), *python_names(qtool), *python_names(numerics)}
    for path in ROOT.glob("schemas/*.schema.json"):
        lines.update(json_keys(json.loads(path.read_text("utf-8")), f"json {path.name.partition('.')[0]}"))
    return lines


def promised():
    return set(PROMISES.read_text("utf-8").splitlines())


def test_nothing_that_was_promised_is_gone():
    assert sorted(promised() - interface()) == []


def test_all_that_is_public_is_promised():
    assert sorted(interface() - promised()) == [], "If these are meant to stay, run: python -m tests.test_public"


@pytest.mark.parametrize(
    ("arguments", "code", "kind"),
    [
        (["--data", DATA, "--target", "ethos-u", "--effort", "fast", "--min-sqnr", 199], 1, "gate"),
        (["--mode", "int3"], 2, "usage"),
        (["--data", "absent.npy"], 3, "file"),
    ],
)
def test_exit_codes_of_failures(cli, tmp_path, arguments, code, kind):
    outcome = cli("quantize", MODEL, "-o", tmp_path / "q.tflite", "--json", *arguments)
    assert (outcome.code, outcome.report["error"]["exit_code"], outcome.report["error"]["kind"]) == (code, code, kind)


@pytest.mark.parametrize(("fault", "code", "kind"), [(KeyError, 4, "bug"), (KeyboardInterrupt, 130, "interrupted")])
def test_exit_codes_of_a_bug_and_of_ctrl_c(cli, monkeypatch, fault, code, kind):
    def load(path):
        raise fault

    monkeypatch.setattr("qtool.formats.load", load)
    outcome = cli("inspect", MODEL, "--json")
    assert (outcome.code, outcome.report["error"]["kind"]) == (code, kind)


def test_a_recipe_of_version_1_still_means_the_same():
    result = qtool.quantize(MODEL, DATA, recipe=STORED / "digits.recipe.v1.json")

    graph = result.model.graphs[0]
    last = {op.kind: op for op in graph.operators}
    assert (graph.inputs[0].dtype, graph.inputs[0].quantization.scale) == ("int8", pytest.approx(0.01))
    assert (last["SOFTMAX"].outputs[0].dtype, last["RSQRT"].outputs[0].dtype) == ("float32", "int16")
    assert [last[kind].operand(1).quantization.scale.size for kind in ("FULLY_CONNECTED", "CONV_2D")] == [1, 32]


def test_a_ranges_file_of_version_1_is_as_good_as_its_samples():
    from_ranges = qtool.quantize(MODEL, ranges=STORED / "digits.ranges.v1.json").model
    from_samples = qtool.quantize(MODEL, DATA, effort="fast").model

    stored, fresh = (
        qtool.compare(MODEL, model, SAMPLES / "digits_test.npy", tensor_samples=0)["sqnr_db"]
        for model in (from_ranges, from_samples)
    )
    assert stored == pytest.approx(fresh, abs=1)


if __name__ == "__main__":
    PROMISES.write_text("".join(f"{line}\n" for line in sorted(promised() | interface())), "utf-8")
