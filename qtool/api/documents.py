"""Reads and writes our own JSON files, which carry a version and have a schema."""

from __future__ import annotations

import json
from typing import Any

from qtool.data import read_text
from qtool.errors import FileError
from qtool.formats.output import PathLike

Document = dict[str, Any]

VERSIONS = {"recipe": 1, "ranges": 1}


def read_json(path: PathLike) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not a JSON number")

    try:
        return json.loads(read_text(path), parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"this is not valid JSON: {error}", "Mend it there, or write it again.") from None


def first_fault(document: Any, schema_name: str) -> str | None:
    from importlib.resources import files

    import jsonschema

    schema = json.loads(files("qtool.schemas").joinpath(f"{schema_name}.schema.json").read_bytes())
    if error := jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(schema).iter_errors(document)):
        place = error.json_path.removeprefix("$").removeprefix(".")
        # A message starts with the value, which may be most of the file. A list of choices is needed whole.
        message = error.message[-1000 if error.validator == "enum" else -200 :]
        return f"at {place}, {message}" if place else message
    return None


def require_valid(document: Any, schema_name: str, source: PathLike) -> Document:
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > VERSIONS[schema_name]:
        raise FileError(source, f"this {schema_name} file has version {version}", "Upgrade qtool to read it.")
    if fault := first_fault(document, schema_name):
        cause = f"this is not a valid {schema_name} file: {fault}"
        raise FileError(source, cause, f"docs/recipes.md and {schema_name}.schema.json describe the format.")
    return dict(document)
