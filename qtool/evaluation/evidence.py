"""What a measurement says nothing about. No gate and no goal on accuracy passes while there is such a gap."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence

from qtool.evaluation.output_error import PartError
from qtool.evaluation.tasks.task import Task, TaskOptions
from qtool.model import Model


def unmeasured_signatures(model: Model, measured: Collection[int], options: TaskOptions) -> Iterator[str]:
    """`measured` holds the indices of the graphs that had data."""
    for signature in model.signatures:
        if model.graphs.index(signature.graph) not in measured and not options.ignores(signature.graph):
            yield (
                f"The signature {signature.key!r} has no data, so it is not compared. "
                f"Give it some as {signature.key}=DATA, or leave out its outputs with --ignore-output."
            )


def unmeasured_outputs(errors: Sequence[PartError], task: Task | None) -> Iterator[str]:
    """An output that never fires scores as exact, however wrong it would be once it does."""
    wholes = [error for error in errors if error.part.is_whole and error.signals]
    if broken := [error for error in wholes if error.has_nan or math.inf in error.noises]:
        yield f"The output {broken[0].part.name} is not finite on some samples."
    elif task and (silence := task.silence()):
        yield silence
    elif silent := [error for error in wholes if error.awaits_firing or not any(error.signals)]:
        level = "next to zero" if any(silent[0].signals) else "zero"
        others = f" {len(silent)} outputs are like this." if len(silent) > 1 else ""
        yield (
            f"The float model's output {silent[0].part.name} is {level} on every sample "
            f"that was judged, so its SQNR says nothing.{others} Add samples that give other values, or leave it out "
            "with --ignore-output."
        )
