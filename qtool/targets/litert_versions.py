"""What each supported version of LiteRT gets wrong, and later ones get right."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from qtool.model import Model
from qtool.targets.finding import Finding
from qtool.targets.weight_forms import WeightForm, in_words


class Fault(NamedTuple):
    fixed_in: tuple[int, int]
    kind: str
    weights: str  # a `WeightForm.code`
    kernels: str  # that have the fault, as `Program.session` names them; "default" is what applications run


FAULTS = (
    Fault((2, 4), "FULLY_CONNECTED", "16c", "default"),
    Fault((2, 4), "FULLY_CONNECTED", "4c", "builtin"),  # in dynamic range
    Fault((2, 4), "DEPTHWISE_CONV_2D", "4c", "reference"),
)


def findings(model: Model) -> Iterator[Finding]:
    """Only warnings, since the file does not tell which version will run it."""
    faults = {(fault.kind, fault.weights): fault.fixed_in for fault in FAULTS if fault.kernels == "default"}
    for op in model.operators():
        if (weights := op.input(1)) and (fixed_in := faults.get((op.kind, code := WeightForm.of(weights).code))):
            version = "LiteRT {}.{}".format(*fixed_in)
            message = f"Before {version}, a {op.kind} with weights in {in_words(code)} runs, but is computed wrongly."
            remedy = f"Run it on {version} or later, or quantize the float model with `qtool quantize --target litert`."
            yield Finding("warning", weights.name, "runtime-version", message, remedy, "run")
