"""Reads the options that custom operators and composites keep in a FlexBuffer."""

from __future__ import annotations

import struct
from typing import Any

from qtool.model import Operator

# Anything larger is an accelerator's program, and the library copies the whole buffer for each key that it reads.
_MAX_BYTES = 1 << 16
# Values may point at one another, so that a few bytes stand for a huge tree. Sound options share little but keys.
_MAX_EXPANSION = 16


def custom_options(op: Operator) -> dict[str, Any]:
    """A custom operator's options or a composite's attributes; empty unless they are a sound FlexBuffer map.

    The bytes are the operator's own affair, and some hold a C struct, so nothing here is an error.
    """
    content = op.options.get("composite_attributes") or op.custom_options
    if not 0 < len(content) <= _MAX_BYTES:
        return {}
    from flatbuffers import flexbuffers

    allowance = _MAX_EXPANSION * len(content)

    def decode(item: Any) -> Any:
        nonlocal allowance
        if (allowance := allowance - 1) < 0:
            raise ValueError("the options expand beyond reason")
        if item.IsMap:
            return {decode(key): decode(value) for key, value in zip(item.AsMap.Keys, item.AsMap.Values, strict=True)}
        if item.IsVector or item.IsTypedVector:
            return list(map(decode, item.AsVector if item.IsVector else item.AsTypedVector))
        value = item.Value
        allowance -= len(value) if isinstance(value, str | bytes) else 0
        return value

    try:
        root = flexbuffers.GetRoot(content)
        return dict(decode(root)) if root.IsMap else {}
    # The library verifies nothing, so damage surfaces as whatever its next step raises.
    except (ArithmeticError, AssertionError, LookupError, RecursionError, TypeError, ValueError, struct.error):
        return {}
