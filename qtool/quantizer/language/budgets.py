"""What each effort spends on a language model."""

from typing import NamedTuple

from qtool.quantizer.options.efforts import BEST, FAST, NORMAL


class TextBudget(NamedTuple):
    """Time and memory grow in step with the tokens, and the error falls ever more slowly."""

    tokens: int  # of the user's text that the weights are fitted on
    own_tokens: int  # the same for text that the model writes, which takes as long again
    scales: int  # that are tried for each block
    descents: int = 0  # passes of learned rounding over int4 weights


TEXT_BUDGETS = {
    FAST.name: TextBudget(tokens=0, own_tokens=0, scales=1),
    NORMAL.name: TextBudget(tokens=12_288, own_tokens=7_168, scales=10),
    BEST.name: TextBudget(tokens=24_576, own_tokens=16_384, scales=24, descents=3),
}
