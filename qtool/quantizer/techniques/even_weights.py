"""Fits a detector or a mask for all its outputs alike, where that is measured to cost the rows that matter nothing.

Some models have no trade to make between their strong responses and their background, and then a focus only leaves
fewer rows to fit on. Without a task, the raw values are the result too.
"""

from __future__ import annotations

from qtool.quantizer.options.efforts import BEST
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.techniques.technique import Context, Technique, has_integer_activations


def _applies(prepared: Prepared) -> bool:
    task = prepared.settings.task
    return has_integer_activations(prepared) and not (task.name or task.logits)


def _drop_focus(prepared: Prepared, context: Context) -> bool:
    prepared.weighs_evenly = bool(context.focuses)
    return prepared.weighs_evenly


EVEN_WEIGHTS = Technique(
    "even-weights", _applies, edit=_drop_focus, effort=BEST, ignores_precisions=True, on_trial=True
)
