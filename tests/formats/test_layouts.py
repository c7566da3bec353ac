"""Holds the layouts equal to the bindings that Google and Samsung generate from their schemas."""

import re
from unittest.mock import Mock

import pytest
from ai_edge_litert import schema_py_generated as tflite
from circle_schema import circle

from qtool.formats import builtins, generated_schema, schema
from qtool.formats.builtins import BUILTINS
from qtool.formats.layout import SCALARS, Layout
from qtool.formats.option_tables import ENUMS, OPTION_TABLES, SECOND_UNION, options_layout
from scripts import generate_schema

RENAMED = {"adjointlhs": "adjx", "adjointrhs": "adjy"}
NOT_IN_CIRCLE = {"quantspec", "blockshape", "externalbuffers", "externalbuffergroups"}


@pytest.fixture(scope="module")
def installed():
    return generate_schema.read_bindings()


@pytest.fixture
def same_schema(installed):
    if has_older_bindings() and any(getattr(generated_schema, name) != installed[name] for name in installed):
        pytest.skip("the installed bindings have an older schema")


def has_older_bindings():
    return generate_schema.is_older(generate_schema.installed_versions(), generated_schema.GENERATED_FROM)


def members(enum):
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


def generated_fields(module, table):
    """Each field's slot, struct code and default, seen by calling the function that adds it."""
    fields = {}
    for function in dir(module):
        if match := re.fullmatch(f"{table}Add(.+)", function):
            getattr(module, function)(builder := Mock(), 0)
            method, (slot, _, default), _ = builder.method_calls[0]
            code = SCALARS.get(method.removeprefix("Prepend").removesuffix("Slot").lower(), "I")
            code = "i" if table == "CallOptions" else code  # the one subgraph index that is unsigned
            fields[RENAMED.get(match[1].lower(), match[1].lower())] = slot, code, default
    return fields


def our_fields(layout, without=()):
    fields = {name.replace("_", ""): field for name, field in layout.fields.items()}
    return {key: (f.slot, f.code, layout.defaults[f.name] or 0) for key, f in fields.items() if key not in without}


def option_tables(first_union, second_union):
    second = {SECOND_UNION + tag: name for tag, name in members(second_union).items()}
    return {tag: name for tag, name in (members(first_union) | second).items() if name != "NONE"}


def layouts_of(dialect):
    details = {*schema.TFLITE.quantization_details.values(), *schema.CIRCLE.quantization_details.values()}
    shared = [value for value in vars(schema).values() if isinstance(value, Layout) and value not in details]
    return [*shared, *schema.SPARSE_INDICES.values(), dialect.tensor, *dialect.quantization_details.values()]


def test_the_generated_module_is_current(installed):
    """If this fails, run: python -m scripts.generate_schema"""
    for constant, definitions in installed.items():
        for name, entries in definitions.items():
            assert entries.items() <= getattr(generated_schema, constant)[name].items(), name
    # A schema only grows, so older bindings can vouch for no more than their part.
    if not has_older_bindings():
        text = generate_schema.render(installed, generated_schema.GENERATED_FROM)
        assert text == generate_schema.OUTPUT.read_text("utf-8")


def test_older_bindings_never_overwrite_the_generated_module(tmp_path, monkeypatch):
    monkeypatch.setattr(generate_schema, "OUTPUT", path := tmp_path / "generated.py")
    path.write_text(newer := generate_schema.render({}, {"ai-edge-litert": "100.0.0"}))
    with pytest.raises(SystemExit, match="newer bindings"):
        generate_schema.main()
    assert path.read_text() == newer
    path.write_text(generate_schema.render({}, {"ai-edge-litert": "2.0.0"}))
    generate_schema.main()
    assert '3: "CONV_2D"' in path.read_text()


def test_what_is_written_by_hand_keeps_up_with_the_schema():
    """Else a new operator would lose its options, or a subgraph index would go stale, without a word."""
    layouts = {tag: options_layout(tag) for tag in OPTION_TABLES}
    used = {builtin.options_tag for builtin in BUILTINS.values()}
    assert [layout.name for tag, layout in layouts.items() if layout.fields and tag not in used] == []
    fields = [field for layout in layouts.values() for field in layout.fields.values()]
    assert [field.name for field in fields if "subgraph" in field.name and "subgraph" not in field.type] == []
    assert set(builtins._USERS_OF_OPTIONS) <= set(OPTION_TABLES.values())
    for listing in builtins._USERS_OF_OPTIONS, builtins._OPERAND_COUNTS:
        kinds = " ".join(listing.values()).split()
        assert sorted(kinds) == sorted(BUILTINS.keys() & kinds)


@pytest.mark.usefixtures("same_schema")
def test_tflite_tables():
    tables = {layout.name: layout for layout in [*layouts_of(schema.TFLITE), schema.TFLITE.subgraph]}
    options = option_tables(tflite.BuiltinOptions, tflite.BuiltinOptions2)
    for name, layout in (tables | {name: options_layout(tag) for tag, name in options.items()}).items():
        assert our_fields(layout) == generated_fields(tflite, name), name


@pytest.mark.usefixtures("same_schema")
def test_circle_tables():
    tables = {layout.name: layout for layout in layouts_of(schema.CIRCLE)}
    options = option_tables(circle.BuiltinOptions.BuiltinOptions, circle.BuiltinOptions2.BuiltinOptions2)
    for name, layout in (tables | {name: options_layout(tag) for tag, name in options.items()}).items():
        assert our_fields(layout, NOT_IN_CIRCLE) == generated_fields(getattr(circle, name), name), name
    assert our_fields(schema.CIRCLE.subgraph, {"dataformat"}) == generated_fields(circle.SubGraph, "SubGraph")


@pytest.mark.usefixtures("same_schema")
def test_operator_codes():
    theirs = members(tflite.BuiltinOperator) | members(circle.BuiltinOperator.BuiltinOperator)
    del theirs[schema.CODE_PLACEHOLDER]
    assert {builtin.code: kind for kind, builtin in BUILTINS.items()} == theirs


def test_an_operator_has_the_options_table_of_its_own_name():
    tables = option_tables(circle.BuiltinOptions.BuiltinOptions, circle.BuiltinOptions2.BuiltinOptions2)
    tags = {name.removesuffix("Options").upper(): tag for tag, name in tables.items()}
    named = {kind: tags[kind.replace("_", "")] for kind in BUILTINS if kind.replace("_", "") in tags}
    assert len(named) > 140
    assert {kind: BUILTINS[kind].options_tag for kind in named} == named


@pytest.mark.parametrize(
    ("dialect", "types", "details"),
    [
        (schema.TFLITE, tflite.TensorType, tflite.QuantizationDetails),
        (schema.CIRCLE, circle.TensorType.TensorType, circle.QuantizationDetails.QuantizationDetails),
    ],
)
@pytest.mark.usefixtures("same_schema")
def test_dialect_enums(dialect, types, details):
    assert dialect.dtypes == {number: name.lower() for number, name in members(types).items()}
    assert {0: "NONE"} | {tag: layout.name for tag, layout in dialect.quantization_details.items()} == members(details)


@pytest.mark.usefixtures("same_schema")
def test_option_enums():
    assert ENUMS["padding"] == members(tflite.Padding)
    assert ENUMS["activation"] == members(tflite.ActivationFunctionType)
