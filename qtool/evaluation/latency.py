"""Times models on this machine. A time is reported or gated, and never decides what qtool writes."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import ExitStack

from qtool.model import Array, Model
from qtool.runtime.litert import Program
from qtool.transforms.cut import before_opaque_operators

_ROUNDS = 8


def time_in_turns(models: Sequence[Model], graph_index: int, sample: Sequence[Array]) -> list[float]:
    """Each model's best time in seconds. They take turns, so that a busy moment slows them all."""
    best = [float("inf")] * len(models)
    with ExitStack() as stack:
        programs = [stack.enter_context(Program(before_opaque_operators(model))) for model in models]
        sessions = [program.session(graph_index) for program in programs]
        for _ in range(_ROUNDS):
            for position, session in enumerate(sessions):
                start = time.perf_counter()
                session.invoke(sample)
                best[position] = min(best[position], time.perf_counter() - start)
    return best
