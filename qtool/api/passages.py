"""The text of a run: the user's, or the model's own."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.api.request import Request
from qtool.model import Array
from qtool.options.efforts import BEST, FAST, NORMAL
from qtool.plan.sections import ModelPlans
from qtool.progress import Progress
from qtool.runtime.subsets import spread
from qtool.workloads.hessians.tokens import MOST_COLUMNS
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.sampling import sample_passages
from qtool.workloads.language.text import sources_of

# That the weights are fitted on. Time and memory grow in step with them, and the error falls ever more slowly.
GIVEN_TOKENS = {FAST.name: 0, NORMAL.name: 12_288, BEST.name: 24_576}
OWN_TOKENS = {FAST.name: 0, NORMAL.name: 7_168, BEST.name: 16_384}  # writing them takes as long again
# Each takes a step of decoding, and so many tell the divergence to about a tenth.
_JUDGED_TOKENS = 1024
_FEWEST_TOKENS = 3072  # so that a search for sizes has something to go by at any effort
# Of each column of the widest layer. With fewer, much of what the fit learns is chance.
_FEWEST_TOKENS_PER_COLUMN = 2


class Passages(NamedTuple):
    fitting: Array
    judging: Array
    is_held_back: bool  # False if the text is too short to spare any of it
    is_own: bool


def enough_tokens(lm: LanguageModel) -> int:
    widths = (op.operand(1).shape[-1] for op in lm.model.operators() if op.kind == "FULLY_CONNECTED")
    return _FEWEST_TOKENS_PER_COLUMN * min(max(widths, default=0), MOST_COLUMNS)


def gather_passages(request: Request, lm: LanguageModel, progress: Progress) -> Passages | None:
    effort, is_own = request.settings.effort, bool(request.options.get("self_calibrate"))
    if not is_own and request.calibration is None:
        return None
    enough = enough_tokens(lm) + lm.decoder.passage_length if effort.refines else 0  # whole passages are cut
    tokens = max((OWN_TOKENS if is_own else GIVEN_TOKENS)[effort.name], enough, _FEWEST_TOKENS) + _JUDGED_TOKENS
    if is_own:
        tokens = min(tokens, (request.data_options.samples or tokens) * lm.decoder.passage_length)
        passages = sample_passages(_quick_copy(request, lm), tokens, request.settings.threads, progress)
    else:
        passages = lm.passages(sources_of(request.calibration), tokens)
    passages = passages[spread(range(len(passages)), request.data_options.samples or len(passages))]
    if len(passages) == 1:
        return Passages(passages, passages, False, is_own)
    count = max(min(_JUDGED_TOKENS // passages.shape[1], len(passages) // 4), 1)
    held = spread(range(len(passages)), count)
    return Passages(lm.as_used(np.delete(passages, held, axis=0)), passages[held], True, is_own)


def _quick_copy(request: Request, lm: LanguageModel) -> LanguageModel:
    """The float model with int8 weights. It writes the same kind of text in a third of the time and memory."""
    settings = request.settings._replace(
        mode="dynamic", weights="int8", block_size=0, granularity="per-channel", effort=FAST, rules=()
    )
    return lm.with_models(ModelPlans(lm, settings, will_fit=False).rewritten())
