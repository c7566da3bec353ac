"""What each effort spends."""

from typing import NamedTuple


class FitBudget(NamedTuple):
    """Limits on GPTQ. Its time grows with each of them, and its accuracy ever more slowly."""

    samples: int
    rows: int  # of a layer's input that its statistics use
    rows_per_column: int
    columns: int  # a wider layer only has its bias corrected
    scales: int  # that are tried for each channel


class Effort(NamedTuple):
    name: str
    level: int  # it uses the techniques of this level and below
    refines: bool  # it keeps statistics of each channel, holds samples back to judge by, and searches int4 scales
    fit: FitBudget
    widening_tolerance_db: float  # what mixed precision may give up in order to widen less
    refits_for_goals: bool = False  # once a search has reached its goal, the weights are fitted with the full budget


# The budget of `fast` only ranks regions for a goal. That of `normal` takes about as long as other quantizers do.
FAST = Effort(
    "fast",
    level=0,
    refines=False,
    fit=FitBudget(samples=16, rows=3000, rows_per_column=4, columns=1536, scales=1),
    widening_tolerance_db=0.75,
)
NORMAL = Effort(
    "normal",
    level=1,
    refines=True,
    fit=FitBudget(samples=84, rows=12_000, rows_per_column=12, columns=3072, scales=12),
    widening_tolerance_db=0.75,
)
BEST = Effort(
    "best",
    level=2,
    refines=True,
    fit=FitBudget(samples=512, rows=60_000, rows_per_column=100, columns=6144, scales=64),
    widening_tolerance_db=0.2,
    refits_for_goals=True,
)
EFFORTS = {effort.name: effort for effort in (FAST, NORMAL, BEST)}
