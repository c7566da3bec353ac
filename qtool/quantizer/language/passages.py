"""The text of a run: the user's, or the model's own."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.language.package import Package
from qtool.language.sampling import sample_passages
from qtool.language.text import sources_of
from qtool.model import Array
from qtool.progress import Progress
from qtool.quantizer.language.budgets import TEXT_BUDGETS
from qtool.quantizer.language.drafts import Drafts
from qtool.quantizer.options.efforts import FAST
from qtool.quantizer.options.request import Request
from qtool.runtime.subsets import spread

# Each takes a step of decoding, and so many tell the divergence to about a tenth.
_JUDGED_TOKENS = 1024
_FEWEST_TOKENS = 3072  # so that a search for sizes has something to go by at any effort


class Passages(NamedTuple):
    fitting: Array
    judging: Array
    is_held_back: bool  # False if the text is too short to spare any of it
    is_own: bool


def gather_passages(request: Request, package: Package, progress: Progress) -> Passages | None:
    budget, is_own = TEXT_BUDGETS[request.settings.effort.name], bool(request.options.get("self_calibrate"))
    if is_own:
        tokens = max(budget.own_tokens, _FEWEST_TOKENS) + _JUDGED_TOKENS
        passages = sample_passages(_quick_copy(request, package), tokens, request.settings.threads, progress)
    elif request.calibration is not None:
        passages = package.passages(
            sources_of(request.calibration), max(budget.tokens, _FEWEST_TOKENS) + _JUDGED_TOKENS
        )
    else:
        return None
    passages = passages[spread(range(len(passages)), request.data_options.samples or len(passages))]
    if len(passages) == 1:
        return Passages(passages, passages, False, is_own)
    count = max(min(_JUDGED_TOKENS // passages.shape[1], len(passages) // 4), 1)
    held = spread(range(len(passages)), count)
    return Passages(np.delete(passages, held, axis=0), passages[held], True, is_own)


def _quick_copy(request: Request, package: Package) -> Package:
    """The float model with int8 weights. It writes the same kind of text in a third of the time and memory."""
    settings = request.settings._replace(
        mode="dynamic", weights="int8", block_size=0, granularity="per-channel", effort=FAST, rules=()
    )
    return package.with_models(Drafts(package, settings, will_fit=False).rewritten())
