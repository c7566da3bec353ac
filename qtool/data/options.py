"""The flags that every command with DATA shares."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from qtool.errors import UsageError

RESIZE_METHODS = ("stretch", "crop", "letterbox")
MAX_SAMPLE_RATE = 1_000_000


class DataOptions(NamedTuple):
    samples: int | None = None  # so many of each sample set, from all over it; of a sequence, the first
    input_shapes: Mapping[str, Sequence[int]] = {}
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    resize: str | None = None
    bgr: bool = False
    state: Sequence[tuple[str, str]] = ()  # (output, input)
    sequence: bool = False
    sample_rate: int | None = None  # of a waveform input, in Hz
    tokenizer: str | os.PathLike[str] | None = None

    @property
    def normalizes(self) -> bool:
        return self.mean is not None or self.std is not None

    @property
    def mentions_images(self) -> bool:
        return self.bgr or self.normalizes or self.resize is not None

    def validate(self) -> None:
        if self.samples is not None and self.samples < 1:
            raise UsageError(f"--samples must be 1 or more, not {self.samples}.")
        if self.sample_rate is not None and not 1 <= self.sample_rate <= MAX_SAMPLE_RATE:
            raise UsageError(f"--sample-rate must be from 1 to {MAX_SAMPLE_RATE:,} Hz, not {self.sample_rate}.")
        if self.resize not in (None, *RESIZE_METHODS):
            raise UsageError(f"--resize must be one of {', '.join(RESIZE_METHODS)}, not {self.resize!r}.")
        if not all(map(math.isfinite, per_channel(self.mean, 0))):
            raise UsageError("--mean must be finite.")
        if not all(0 < value < math.inf for value in per_channel(self.std, 1)):
            raise UsageError("--std must be finite and above 0.")


def split_data_options(options: Mapping[str, Any], allowed: Collection[str]) -> tuple[DataOptions, dict[str, Any]]:
    """The options that go with DATA, and the rest, which must be among the `allowed`."""
    rest = {"input_shapes" if name == "input_shape" else name: value for name, value in options.items()}
    fields = {name: rest.pop(name) for name in DataOptions._fields if name in rest}
    if isinstance(fields.get("state"), Mapping):
        fields["state"] = tuple(fields["state"].items())
    if unknown := sorted(rest.keys() - allowed):
        raise UsageError(f"There is no option {unknown[0]!r}. The options are the flags, with underscores for hyphens.")
    return DataOptions(**fields), rest


def per_channel(values: float | Sequence[float] | None, default: float) -> tuple[float, ...]:
    if values is None:
        return (default,)
    return tuple(values) if isinstance(values, Collection) else (values,)
