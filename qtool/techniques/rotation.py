"""Hadamard rotation, which spreads a layer's outlier channels over their neighbours."""

from __future__ import annotations

from qtool.options.efforts import BEST
from qtool.options.rules import Choice
from qtool.plan.prepared import Prepared
from qtool.techniques.technique import (
    Context,
    Technique,
)
from qtool.transforms.channels.rotate import rotate


def _applies(prepared: Prepared) -> bool:
    """Not in a static mode, even if its activations all became float: that was for speed, which rotation costs."""
    settings = prepared.settings
    return not (settings.is_static or settings.mode == "float16" or settings.strict)


def rotate_layers(prepared: Prepared, _: Context) -> bool:
    on_grid = prepared.layers_on_grid()
    added = rotate(prepared.model, lambda layer: layer not in on_grid and prepared.choice_for(layer).precision is None)
    for op in added:
        prepared.choices[op.outputs[0]] = Choice("float32", "it turns a layer's input to spread outlier channels")
    return bool(added)


# Half a decibel is the least that stands out from the noise of a score.
ROTATION = Technique("rotation", _applies, edit=rotate_layers, effort=BEST, on_trial=True, min_gain_db=0.5)
