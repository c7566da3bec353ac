"""Holds a converted model to its ONNX original, and finds by the values how each port's axes were moved."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from qtool.api.onnx.original import Original
from qtool.errors import FileError
from qtool.evaluation.postprocessing import last_step
from qtool.model import Array, Model, Tensor
from qtool.model.conversion import OriginalPort
from qtool.runtime.litert import Program

Axes = tuple[int, ...]
Ports = dict[str, OriginalPort]

# Errors relative to the values. Right conversions are below 1e-5 (100 dB), and int8 is rarely below 1e-2 (40 dB).
_TOLERANCE, _FLOAT16_TOLERANCE = 1e-3, 1e-2
# A slice, such as the scores beside boxes in pixels, may be off by so many times that, plus a tenth of the whole's.
_SLICE_FACTOR, _SMALLEST_SLICE = 30, 16
# Rounding decides near ties, so a few chosen classes or ranked rows may differ.
_SAME_CLASSES, _SAME_ROWS = 0.99, 0.9
_STEADINESS = 10  # right conversions were off by up to twice what the inputs' last bit does
_SIGMOID_ERROR = 2.0**-22  # ONNX Runtime's is so far off however small it is, as where a sample shows nothing
_FAINTEST_SIGMOID = _SIGMOID_ERROR / _FLOAT16_TOLERANCE
_MOST_LAYOUTS = 24


def matched_ports(original: Original, model: Model, file: Path) -> tuple[Ports, Ports]:
    """The inputs and the outputs, by the converted tensors' names. Raises FileError if the two models differ."""
    graph, first = model.graphs[0], original.trials[0]
    inputs = _paired(graph.inputs, list(first.inputs), "inputs", file)
    outputs = _paired(graph.outputs, list(first.outputs), "outputs", file)
    layouts = [list(_layouts(original.shapes[name], tensor.declared_shape)) for tensor, name in inputs.items()]
    has_float16 = any(values.dtype == np.float16 for values in (*first.inputs.values(), *first.outputs.values()))
    tolerance = _FLOAT16_TOLERANCE if has_float16 else _TOLERANCE
    ranks_rows = any(op.kind.startswith(("TOPK", "NON_MAX_SUPPRESSION")) for op in model.operators())
    # Some models magnify rounding on some inputs, and those cannot tell a right conversion from a wrong one.
    trials = [trial for trial in original.trials if trial.rounding < tolerance / _STEADINESS]
    trials, faults = trials or [min(original.trials, key=lambda trial: trial.rounding)], []
    with Program(model, file) as program:
        session = program.session()
        for choice in itertools.islice(itertools.product(*layouts), _MOST_LAYOUTS):
            moves = dict(zip(inputs.values(), choice, strict=True))
            samples = ([trial.inputs[name].transpose(moves[name]) for name in moves] for trial in trials)
            results = [session.run(list(map(_with_axis, inputs, sample))) for sample in samples]
            found: Ports = {}
            for position, (tensor, name) in enumerate(outputs.items()):
                pairs = [(trial.outputs[name], got[position]) for trial, got in zip(trials, results, strict=True)]
                if last_step(graph, tensor) == "LOGISTIC":
                    pairs = [(_above_noise(wanted), _above_noise(got)) for wanted, got in pairs]
                if (axes := _agreeing_layout(pairs, tolerance, ranks_rows)) is None:
                    faults.append(f"its output {name!r} differs from ONNX Runtime's {_difference(pairs)}")
                    break
                found[tensor.name] = OriginalPort(name, first.outputs[name].shape, axes)
            else:
                return {t.name: OriginalPort(n, original.shapes[n], moves[n]) for t, n in inputs.items()}, found
    shapes = [list(tensor.shape) for tensor in inputs], [list(original.shapes[name]) for name in inputs.values()]
    cause = faults[0] if faults else "its inputs have the shapes {}, not {}".format(*shapes)
    raise FileError(file, cause, "")


def _above_noise(chances: Array) -> Array:
    """A sigmoid that sees nothing is all within ONNX Runtime's own error."""
    return np.maximum(chances, _FAINTEST_SIGMOID)


def _with_axis(tensor: Tensor, values: Array) -> Array:
    return values if values.ndim else values.reshape(tensor.shape)


def _paired(tensors: list[Tensor], names: list[str], side: str, file: Path) -> dict[Tensor, str]:
    """Each tensor's name in ONNX. Those that were renamed go by their order."""
    if len(set(tensors)) != len(names):
        raise FileError(file, f"it has {len(set(tensors))} {side}, not {len(names)}", "")
    own = {tensor.name: tensor for tensor in tensors if tensor.name in names}
    renamed = (name for name in names if name not in own)
    return {tensor: tensor.name if own.get(tensor.name) is tensor else next(renamed) for tensor in tensors}


def _layouts(shape: Sequence[int], converted: Sequence[int]) -> Iterator[Axes]:
    """The orders of axes that give the converted shape, in which -1 is any length. The likely ones come first."""
    if not shape and tuple(converted) == (1,):  # onnx2tf gives a scalar an axis
        yield ()
    same = tuple(range(len(shape)))
    orders = itertools.chain([same, (*same[:1], *same[2:], *same[1:2])], itertools.permutations(same[:6]))
    for axes in dict.fromkeys(orders):
        if len(axes) == len(shape) == len(converted) and all(converted[n] in (shape[axes[n]], -1) for n in same):
            yield axes


def _agreeing_layout(pairs: list[tuple[Array, Array]], tolerance: float, ranks_rows: bool) -> Axes | None:
    for axes in itertools.islice(_layouts(pairs[0][0].shape, pairs[0][1].shape), _MOST_LAYOUTS):
        if all(_agrees(wanted.transpose(axes), got, tolerance, ranks_rows) for wanted, got in pairs):
            return axes
    return () if all(wanted.size == got.size == 0 for wanted, got in pairs) else None


def _agrees(wanted: Array, got: Array, tolerance: float, ranks_rows: bool) -> bool:
    wanted, got = np.atleast_1d(wanted, got)
    if wanted.shape != got.shape or not wanted.size:
        return wanted.size == got.size == 0
    if wanted.dtype.kind != "f":
        is_same = bool(np.mean(wanted == got) >= _SAME_CLASSES)
    else:
        is_same = _is_close(wanted, got, tolerance)
    return is_same or (ranks_rows and _has_same_rows(wanted, got, tolerance))


def _is_close(wanted: Array, got: Array, tolerance: float) -> bool:
    is_infinite = np.isinf(wanted)  # as masked logits are
    if not np.array_equal(wanted[is_infinite], got[is_infinite]) or not np.isfinite(got[~is_infinite]).all():
        return False
    signal, actual = (np.where(is_infinite, 0, values).astype(np.float64) for values in (wanted, got))
    power, noise = signal**2, (signal - actual) ** 2
    is_faint_sigmoid = signal.min() >= 0 and _FAINTEST_SIGMOID < signal.max() <= 1
    if is_faint_sigmoid and noise.max() <= _SIGMOID_ERROR**2:
        return True
    allowed = power.mean() * tolerance**2
    for axis in (axis for axis, length in enumerate(wanted.shape) if wanted.size >= length * _SMALLEST_SLICE):
        others = tuple(other for other in range(wanted.ndim) if other != axis)
        if (noise.mean(others) > power.mean(others) * (_SLICE_FACTOR * tolerance) ** 2 + allowed / 100).any():
            return False
    return bool(noise.mean() <= allowed)


def _has_same_rows(wanted: Array, got: Array, tolerance: float) -> bool:
    """In any order. A row is the last axis, or a single value of a flat list."""
    width = wanted.shape[-1] if wanted.ndim and wanted.size > wanted.shape[-1] else 1
    rows, others = (values.reshape(-1, width).astype(np.float64) for values in (wanted, got))
    margins = tolerance * np.abs(rows).max(axis=0)
    looked_at = rows[:: len(rows) // 300 + 1]
    return bool(np.mean([(np.abs(others - row) <= margins).all(axis=1).any() for row in looked_at]) >= _SAME_ROWS)


def _difference(pairs: list[tuple[Array, Array]]) -> str:
    wanted, got = next((pair for pair in pairs if not _agreeing_layout([pair], _TOLERANCE, False)), pairs[0])
    if not (layouts := list(_layouts(wanted.shape, got.shape))):
        return f"in its shape, {list(got.shape)} against {list(wanted.shape)}"
    with np.errstate(invalid="ignore"):
        error = min(np.abs(wanted.transpose(axes).astype(float) - got).max(initial=0) for axes in layouts)
    return f"by up to {error:.3g}, on values of up to {np.abs(wanted).max(initial=0):.3g}"
