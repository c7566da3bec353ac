"""Tensor types, named as the schemas name them but in lower case, and how their elements are stored."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Types missing here (string, resource, variant, Circle's block formats) have no fixed element size.
BITS = {
    **dict.fromkeys(("int2",), 2),
    **dict.fromkeys(("int4", "uint4"), 4),
    **dict.fromkeys(("int8", "uint8", "bool", "float8_e4m3fn", "float8_e5m2"), 8),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 16),
    **dict.fromkeys(("int32", "uint32", "float32"), 32),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 64),
    "complex128": 128,
}
STEPS_OF_8_BITS = 255  # from the lowest code to the highest


def stored_bytes(dtype: str, elements: int) -> int:
    return (elements * BITS[dtype] + 7) // 8


def code_range(dtype: str) -> tuple[int, int]:
    """The lowest and highest value of an integer type."""
    bits = BITS[dtype]
    return (0, (1 << bits) - 1) if dtype.startswith("u") else (-(1 << bits - 1), (1 << bits - 1) - 1)


def decode(raw: NDArray[np.uint8], dtype: str, elements: int) -> NDArray[Any]:
    """Stored bytes as a flat array. Narrow integers come back as 8-bit ones, and bfloat16 as float32."""
    bits = BITS[dtype]
    if bits < 8:
        # The first element is in the lowest bits. Moving each to the top and back extends its sign.
        on_top = raw[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (on_top.view(np.uint8 if dtype.startswith("u") else np.int8) >> (8 - bits)).reshape(-1)[:elements]
    raw = raw[: stored_bytes(dtype, elements)]
    if dtype == "bfloat16":
        return (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return raw if dtype.startswith("float8") else raw.view(dtype)


def pack_int4(codes: NDArray[Any]) -> NDArray[np.uint8]:
    flat = codes.reshape(-1).astype(np.uint8)
    packed = flat[::2] & 15
    packed[: flat.size // 2] |= flat[1::2] << 4
    return packed.astype(np.uint8, copy=False)
