"""Replays one integer layer of a model through qtool.numerics, beside a real runtime."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qtool import numerics
from qtool.analysis.accumulators import accumulate, centred
from qtool.analysis.subject import start
from qtool.data import SampleSet
from qtool.errors import UsageError
from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.model.dtypes import code_range
from qtool.numerics.rounding import round_away
from qtool.runtime.litert import Program, to_stored
from qtool.runtime.steps import Runner, is_ordered, run_samples

KINDS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "RSQRT")
_ACTIVATION_LIMITS = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}


class Stage(NamedTuple):
    """The arguments of numerics.requantize that turn a layer's accumulators into codes."""

    scale: Array
    zero_point: int
    dtype: str
    rounding: str
    bounds: tuple[int, int]

    def run(self, accumulators: Array) -> Array:
        return numerics.requantize(accumulators, **self._asdict())


class Step(NamedTuple):
    """One sample."""

    inputs: Array
    accumulators: Array | None  # with the bias; RSQRT has none
    codes: Array
    runtime_codes: Array


def refusal(op: Operator) -> str | None:
    """Why the operator cannot be replayed."""
    if op.kind not in KINDS:
        return f"is a {op.label}, and only {', '.join(KINDS)} can be replayed"
    source, result = op.operand(0), op.outputs[0]
    if source.is_constant or not all(_is_coded(t) and t.dtype == source.dtype for t in (source, result)):
        return f"turns {source.dtype} into {result.dtype}, so it is not an integer layer"
    if op.kind == "RSQRT":
        return None
    weights = op.operand(1)
    if not (
        weights.quantization and all(t.is_constant and not t.sparsity and "int" in t.dtype for t in op.operands[1:])
    ):
        return "has weights or a bias that are not dense integer constants"
    if weights.quantization.block_size or op.options.get("weights_format") or op.activation not in _ACTIVATION_LIMITS:
        return "has weights in blocks, shuffled weights or an activation that no output stage applies"
    return None


def _is_coded(tensor: Tensor) -> bool:
    return tensor.dtype in ("int8", "uint8", "int16") and bool(
        tensor.quantization and tensor.quantization.scale.size == 1
    )


def params(tensor: Tensor) -> numerics.QuantParams:
    assert tensor.quantization
    return numerics.QuantParams(tensor.quantization.scale[0], int(tensor.quantization.zero_point[0]), tensor.dtype)


def rounding_of(op: Operator, runtime: str) -> str:
    """The rule that the runtime was seen to use; docs/arithmetic.md has the table."""
    dtype, bias, is_dense = op.outputs[0].dtype, op.input(2), op.kind == "FULLY_CONNECTED"
    if runtime == "litert" and dtype != "int16":
        return "fp32"
    if runtime.startswith("litert") and is_dense:
        return "float64"
    return "wide" if dtype == "int16" and (bias is None or bias.dtype == "int64") else "double"


def output_stage(op: Operator, rounding: str) -> Stage:
    source, weights, result = (t.quantization for t in (op.operand(0), op.operand(1), op.outputs[0]))
    assert source
    assert weights
    assert result
    dtype, zero_point = op.outputs[0].dtype, int(result.zero_point[0])
    # XNNPACK forms the scale in float32 throughout, and TFLite's uint8 kernels only its product.
    product = source.scale * (weights.scale if rounding == "fp32" or dtype == "uint8" else weights.scale.astype(float))
    scale = product / (result.scale if rounding == "fp32" else result.scale.astype(float))
    limits = np.array(_ACTIVATION_LIMITS[op.activation], np.float32) / result.scale
    low, high = np.clip(round_away(limits.clip(-1e6, 1e6)) + zero_point, *code_range(dtype)).astype(int).tolist()
    return Stage(scale.astype(float), zero_point, dtype, rounding, (low, high))


class Replay:
    def __init__(self, model: Model, graph: Graph, op: Operator, runtime: str) -> None:
        if reason := refusal(op):
            raise UsageError(f"The operator {op.name!r} {reason}.")
        self._model, self._graph, self._op, self._runtime = model, graph, op, runtime
        self.stage = None if op.kind == "RSQRT" else output_stage(op, rounding_of(op, runtime))
        self.rsqrt_rule = "tflite-micro" if runtime == "tflite-micro" else "litert"
        bias = op.input(2)
        self.bias = bias.array().reshape(-1).astype(np.int64) if bias else np.zeros(1, np.int64)
        self._weights = centred(op.operand(1), op.operand(1).array()) if self.stage else np.empty(0)

    def steps(self, samples: SampleSet) -> Iterator[Step]:
        """The layer's input is what the runtime itself computes, so each layer is judged on its own."""
        source, result = self._op.operand(0), self._op.outputs[0]
        model, outputs = self._with_layer_exposed(is_ordered(samples))
        with Program(model) as program:
            runner = _KeepingInputs(start(program, 0, self._runtime))
            for values in run_samples(runner, samples):
                # Where a tensor is listed twice, the later one wins.
                seen = dict(zip([*self._graph.inputs, *outputs], [*runner.sample, *values], strict=True))
                inputs, runtime_codes = (to_stored(tensor, seen[tensor]) for tensor in (source, result))
                accumulators, codes = self._compute(inputs)
                yield Step(inputs, accumulators, codes, runtime_codes.reshape(codes.shape))

    def _compute(self, inputs: Array) -> tuple[Array | None, Array]:
        source, result = self._op.operand(0), self._op.outputs[0]
        if self.stage is None:
            return None, numerics.rsqrt(inputs, params(source), params(result), self.rsqrt_rule)
        sums = accumulate(self._op, centred(source, inputs), self._weights) + self.bias
        # A sum that leaves int32 is kept whole, so that the output stage refuses it where the kernel would wrap.
        narrow = sums.astype(np.int32)
        accumulators = narrow if source.dtype != "int16" and np.array_equal(narrow, sums) else sums
        return accumulators, self.stage.run(accumulators)

    def _with_layer_exposed(self, has_state: bool) -> tuple[Model, list[Tensor]]:
        """Stops after the layer, unless later operators write state that it will read."""
        graph = self._graph
        operators = graph.operators if has_state else graph.operators[: graph.operators.index(self._op) + 1]
        outputs = list(graph.outputs) if has_state else []
        outputs += [t for t in (self._op.operand(0), self._op.outputs[0]) if t not in (*graph.inputs, *outputs)]
        exposed = Graph(graph.name, graph.inputs, outputs, operators)
        exposed.tidy()
        return Model(exposed.with_callees(), format=self._model.format, path=self._model.path), outputs


class _KeepingInputs:
    """Not every runtime lets an input be an output too."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.sample: Sequence[Array] = ()

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        self.sample = sample
        return self._runner.run(sample, reset)
