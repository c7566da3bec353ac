"""Runs a model on a device's runtime and on LiteRT, with made-up samples, to see whether the two agree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.evaluation.postprocessing import last_step
from qtool.evaluation.sqnr import decibels
from qtool.model import Array, Graph, Model, Tensor
from qtool.model.dtypes import code_range
from qtool.operators import Trait, has_trait
from qtool.runtime import RunError
from qtool.runtime.isolated import IsolatedSession
from qtool.runtime.litert import Program
from qtool.runtime.runtimes import Runtime
from qtool.runtime.simulate import simulated
from qtool.runtime.steps import Runner, run_all
from qtool.targets.finding import Finding
from qtool.targets.target import Target
from qtool.targets.view import sentence
from qtool.transforms.legalize.float16_limits import SMALLEST_NORMAL

_SAMPLES = 4
# Sound runtimes round differently, and a model magnifies that as it would one step of noise on its input. A fault is
# this many times larger in energy than that noise, and than one step of the output, and leaves under 20 dB.
_MARGIN, _SHARE_OF_SIGNAL = 10, 0.01
_SHARE_IN_FLOAT16 = 0.1  # its rounding alone left three real models 16 to 19 dB on noise
_FEWEST_INDICES = 16  # of fewer, a majority may change on ties alone
_REMEDY = "Quantize the float model for this target, or find the operator by ending the model earlier with --cut-at."

Samples = list[list[Array]]


class Trial(NamedTuple):
    loaded: bool
    ran: bool
    findings: list[Finding]
    warnings: list[str]


def run_trial(model: Model, path: Path | None, target: Target, runtime: Runtime) -> Trial:
    """`path` holds the model, if given."""
    try:
        session = runtime.open(Program(model), path=path)
    except RunError as error:
        return Trial(False, False, [load_finding(error)], [])
    loaded = not runtime.command  # a runner shows that only by running
    if any(tensor.dtype in ("string", "resource", "variant") for tensor in model.graphs[0].inputs):
        return Trial(loaded, False, [], ["It was not run, because samples cannot be made up for its inputs."])
    samples, nudged = _made_up(model.graphs[0].inputs)
    warnings, expected = [], None
    try:
        litert = IsolatedSession(_simulation if target.needs_simulation(model) else _on_litert, model, "LiteRT")
        expected = _outputs(litert, samples), _outputs(litert, nudged)
    except RunError as error:
        warnings.append(f"Nothing was compared. On made-up samples, {error.cause.rstrip('.')}.")
    try:
        actual = _outputs(session, samples)
    except RunError as error:
        # If LiteRT fails on them too, the samples may be to blame.
        finding = Finding("error" if expected or not loaded else "warning", None, "run", _said(error), _REMEDY, "run")
        return Trial(loaded, False, [finding], warnings)
    if expected is None or any(has_trait(op, Trait.RANDOM) for op in model.operators()):
        return Trial(True, True, [], warnings)
    return Trial(True, True, list(_differences(model.graphs[0], actual, *expected, runtime)), warnings)


def load_finding(error: RunError) -> Finding:
    remedy = "Export the model without what the runtime refuses. --debug shows all that it printed."
    return Finding("error", None, "load", _said(error), remedy, "run")


def _said(error: RunError) -> str:
    return sentence(error.cause.rstrip("."))


def _on_litert(model: Model) -> Runner:
    with Program(model) as program:
        return program.session(kernels="builtin")


def _simulation(model: Model) -> Runner:
    return _on_litert(simulated(model))


def _made_up(inputs: Sequence[Tensor]) -> tuple[Samples, Samples]:
    """Samples of real values, and the same moved by up to one step."""
    random = np.random.default_rng(0)

    def draw(tensor: Tensor) -> tuple[Array, Array]:
        if tensor.quantization and "int" in tensor.dtype:
            low, high = tensor.quantization.dequantize(np.array(code_range(tensor.dtype)))
        elif "float" in tensor.dtype:
            low, high = 0.0, 1.0
        else:  # most likely an index, a length or a mask
            return (np.ones(tensor.shape, tensor.dtype),) * 2
        values = random.triangular(low, (low + high) / 2, high, tensor.shape)
        moved = np.clip(values + random.uniform(-1, 1, tensor.shape) * (high - low) / 255, low, high)
        return np.asarray(values, np.float32), np.asarray(moved, np.float32)

    pairs = [list(map(draw, inputs)) for _ in range(_SAMPLES)]
    return [[first for first, _ in pair] for pair in pairs], [[second for _, second in pair] for pair in pairs]


def _outputs(session: Runner, samples: Samples) -> list[Array]:
    """Each output's values for all samples, in one row. State is carried, since not every runtime can clear it."""
    columns = zip(*run_all(session, samples, sequence=True), strict=True)
    return [np.concatenate([values.ravel() for values in column]) for column in columns]


def _differences(
    graph: Graph, actual: list[Array], expected: list[Array], nudged: list[Array], runtime: Runtime
) -> Iterator[Finding]:
    for tensor, got, wanted, near in zip(graph.outputs, actual, expected, nudged, strict=True):
        near = near if near.size == wanted.size else wanted
        beyond = partial(_difference, got, wanted, near, _step_of(graph, tensor))
        if difference := beyond(_SHARE_OF_SIGNAL):
            message = sentence(f"{runtime.title} computes this output differently from LiteRT: {difference}")
            if runtime.is_gpu and not beyond(_SHARE_IN_FLOAT16):
                remedy = "Float16 alone may explain that. Measure it, with `qtool compare --runtime gpu`."
                yield Finding("warning", tensor.name, "mismatch", message, remedy, "run")
            else:
                yield Finding("error", tensor.name, "mismatch", message, _REMEDY, "run")


def _step_of(graph: Graph, output: Tensor) -> float:
    """The least difference in it that counts."""
    if output.quantization:
        return float(output.quantization.scale.max())
    # Float16 may make 0 of a smaller probability, and noise often gives no other.
    return SMALLEST_NORMAL if last_step(graph, output) in ("LOGISTIC", "SOFTMAX") else 0.0


def _difference(got: Array, wanted: Array, near: Array, step: float, share: float) -> str | None:
    if got.size != wanted.size:
        return f"{got.size} values instead of {wanted.size}"
    if wanted.dtype.kind != "f":
        wrong = np.count_nonzero((got != wanted) & (near == wanted))
        return f"{wrong} of {got.size} values differ" if got.size >= _FEWEST_INDICES and wrong > got.size / 2 else None
    finite = np.isfinite(wanted) & np.isfinite(near)
    got, wanted, near = (values[finite].astype(np.float64) for values in (got, wanted, near))
    if not np.isfinite(got).all():
        return "it gives NaN or infinity"
    signal, noise, tolerated = (np.square(values).sum() for values in (wanted, got - wanted, near - wanted))
    if noise > max(_MARGIN * tolerated, _MARGIN * step**2 * np.count_nonzero(got != wanted), share * signal):
        return f"they agree to {decibels(signal, noise):.0f} dB on made-up samples"
    return None
