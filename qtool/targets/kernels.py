"""Which kinds of operator a runtime computes correctly, and at which precisions."""

from __future__ import annotations

from collections.abc import Mapping

# A precision is "float32", "dynamic" (for dynamic range), or the type of quantized activations.
KernelTable = Mapping[str, tuple[str, ...]]


def kernel_table(rows: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Each row has precisions, then the kinds or custom operators that run at just those, all between spaces."""
    return {kind: tuple(precisions.split()) for precisions, kinds in rows.items() for kind in kinds.split()}
