"""--max-bytes: gives int4 weights to the layers that lose the least for each byte that they save."""

from __future__ import annotations

import os
from collections.abc import Callable

from qtool import formats
from qtool.errors import GateError
from qtool.model import Model
from qtool.plan.prepared import Overrides, merged
from qtool.search.candidates import Candidate, CandidateBuilder
from qtool.search.constraints import margin_loss
from qtool.search.ladders import Ladder, Ladders
from qtool.search.sensitivity import Sensitivity
from qtool.search.trials import Trials


def within_size(
    builder: CandidateBuilder, trials: Trials | None, start: Overrides, finish: Callable[[Overrides], Candidate]
) -> Candidate:
    """The most accurate that differs from `start` only in its weights."""
    settings, ladder = builder.settings, Ladders(builder, start).of_weights()
    assert settings.max_bytes is not None
    smallest, cost = (sum(rungs[at].cost for rungs in ladder) for at in (0, -1))
    overrides, sensitivity = start, None
    while True:
        # The bytes of each form are known but for padding and names, and techniques add biases and operators.
        # So the finished model has the last word.
        settings.target.finish(draft := builder.draft(overrides))
        size = size_of(draft)
        if size <= settings.max_bytes and (size := size_of((found := finish(overrides)).model)) <= settings.max_bytes:
            return found
        if cost <= smallest:
            raise GateError(
                f"--max-bytes {settings.max_bytes} is out of reach: the smallest {settings.mode} form of "
                f"{builder.prepared.model.path} for {settings.target.title} has {size:,} bytes. Allow that many."
            )
        sensitivity = sensitivity or _sensitivity(trials, start, ladder)
        weights, cost = sensitivity.most_accurate_within(cost - (size - settings.max_bytes))
        overrides = merged(start, weights)


def size_of(model: Model) -> int:
    with open(os.devnull, "wb") as nowhere:
        return formats.write(model, nowhere, model.format)


def _sensitivity(trials: Trials | None, start: Overrides, ladder: Ladder) -> Sensitivity:
    """Without samples, every layer is taken to do the same harm, and half of it in blocks."""

    def assumed(overrides: Overrides) -> float:
        return sum(0.5 if choice.block_size else 1.0 for choice in overrides.values())

    if trials is None:
        return Sensitivity(ladder, assumed, trials=len(ladder))
    return trials.sensitivity(start, ladder, margin_loss, rounds_at_top=True)
