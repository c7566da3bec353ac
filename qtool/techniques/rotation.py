"""Hadamard rotation, which spreads a layer's outlier channels over their neighbours."""

from __future__ import annotations

from qtool.options.efforts import BEST
from qtool.plan.prepared import Prepared
from qtool.plan.rotations import may_rotate_normalized, rotate_layers, rotate_normalized
from qtool.techniques.technique import Context, Technique
from qtool.transforms.channels.rotate import turnable


def _applies(prepared: Prepared) -> bool:
    """Not in a static mode, even if its activations all became float: that was for speed, which rotation costs."""
    settings = prepared.settings
    return not (settings.is_static or settings.mode == "float16" or settings.strict)


def _rotate_all(prepared: Prepared, _: Context) -> bool:
    on_grid = prepared.layers_on_grid()
    chosen = turnable(prepared.model, lambda op: op not in on_grid and prepared.choice_for(op).precision is None)
    return rotate_layers(prepared, chosen)


NORMALIZED_ROTATION = Technique(
    "normalized rotation", may_rotate_normalized, edit=lambda prepared, _: rotate_normalized(prepared), judged=False
)
# Half a decibel is the least that stands out from the noise of a score.
ROTATION = Technique("rotation", _applies, edit=_rotate_all, effort=BEST, on_trial=True, min_gain_db=0.5)
