"""What each effort spends."""

from typing import NamedTuple


class FitBudget(NamedTuple):
    """Limits on GPTQ. Its time grows with each of them, and its accuracy ever more slowly."""

    samples: int
    rows: int  # of a layer's input that its statistics use
    rows_per_column: int
    columns: int  # a wider layer only has its bias corrected
    pooled_columns: int  # the same for an int8 layer behind a global pooling, unless its rounding does real harm
    scales: int  # that are tried for each channel


class Effort(NamedTuple):
    name: str
    level: int  # it uses the techniques of this level and below
    refines: bool  # it keeps statistics of each channel, holds samples back to judge by, and searches int4 scales
    fit: FitBudget
    trials: int  # drafts that a search may run to find the layers that lose most
    fits: int  # mixed forms that it may fit in full, beside the plain ones


# `fast` fits no weights, and searches only for a goal or a size.
FAST = Effort(
    "fast",
    level=0,
    refines=False,
    fit=FitBudget(samples=16, rows=3000, rows_per_column=4, columns=1536, pooled_columns=256, scales=1),
    trials=36,
    fits=3,
)
NORMAL = Effort(
    "normal",
    level=1,
    refines=True,
    fit=FitBudget(samples=84, rows=12_000, rows_per_column=12, columns=3072, pooled_columns=256, scales=12),
    trials=36,
    fits=3,
)
BEST = Effort(
    "best",
    level=2,
    refines=True,
    fit=FitBudget(samples=512, rows=60_000, rows_per_column=100, columns=6144, pooled_columns=6144, scales=64),
    trials=96,
    fits=4,
)
EFFORTS = {effort.name: effort for effort in (FAST, NORMAL, BEST)}
