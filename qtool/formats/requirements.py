"""How a file states the oldest runtime that it needs.

Runtimes never read `min_runtime_version`. But each refuses a file that lists an operator version it does not know,
whether or not an operator uses it. Delegates look only at the versions in use, so listing one more costs nothing.
"""

from __future__ import annotations

import re

from qtool.formats.builtins import BUILTINS
from qtool.formats.staleness import MIN_RUNTIME_KEY, REQUIRED_CODE_KEY, current_metadata, remember_structure
from qtool.model import Model

Code = tuple[str, int]  # an operator's kind and version

_VERSION_BYTES = 16  # TensorFlow's converter pads it so


def declare_requirements(model: Model, tensorflow_version: str | None, code: Code | None) -> None:
    """In place of the earlier ones. Both are dropped if the model is edited again."""
    entries = {
        MIN_RUNTIME_KEY: tensorflow_version and tensorflow_version.ljust(_VERSION_BYTES, "\0"),
        REQUIRED_CODE_KEY: code and "{}:{}".format(*code),
    }
    model.metadata = {key: content for key, content in current_metadata(model).items() if key not in entries}
    model.metadata |= {key: text.encode() for key, text in entries.items() if text}
    remember_structure(model)


def required_code(model: Model) -> Code | None:
    """What the file lists only so that older runtimes refuse it."""
    entry = current_metadata(model).get(REQUIRED_CODE_KEY, b"") if REQUIRED_CODE_KEY in model.metadata else b""
    found = re.fullmatch(r"(\w+):(\d\d?)", entry.decode("ascii", "replace"))
    return (found[1], int(found[2])) if found and found[1] in BUILTINS and BUILTINS[found[1]].code >= 0 else None
