"""Replays one integer layer of a model through qtool.numerics, beside a real runtime."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from qtool import numerics
from qtool.analysis.accumulators import accumulate, centred
from qtool.data import SampleSet
from qtool.errors import UsageError
from qtool.model import Array, Graph, Model, Operator, Quantization, Tensor
from qtool.model.dtypes import code_range
from qtool.model.names import short_names
from qtool.numerics.reciprocal_root import RUNTIMES as RSQRT_RULES
from qtool.numerics.requantization import ROUNDINGS
from qtool.numerics.rounding import round_away
from qtool.operators import EVERYTHING, Trait, has_trait, record_of
from qtool.runtime import RUNTIMES
from qtool.runtime.litert import Program, to_stored
from qtool.runtime.runtimes import Runtime
from qtool.runtime.steps import Runner, is_ordered, run_samples
from qtool.targets.quirks import is_grouped
from qtool.transforms.legalize.quantized_layers import layer_behind

KINDS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "RSQRT")
_LAYERS_LISTED = 20
_LANES = 8  # channels that LiteRT's own depthwise kernel rounds at once, by `up-up`; the rest get `double`


class Stage(NamedTuple):
    """The arguments of numerics.requantize that turn a layer's accumulators into codes."""

    scale: Array
    zero_point: int
    dtype: str
    rounding: str
    bounds: tuple[int, int]


class Step(NamedTuple):
    """One sample."""

    inputs: Array
    accumulators: Array  # with the bias; empty for RSQRT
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
    clamps = op.activation == "NONE" or has_trait(op.activation, Trait.FUSIBLE)
    if weights.quantization.block_size or op.options.get("weights_format") or not clamps:
        return "has weights in blocks, shuffled weights or an activation that no output stage applies"
    return None


def _is_coded(tensor: Tensor) -> bool:
    return tensor.dtype in ("int8", "uint8", "int16") and bool(
        tensor.quantization and tensor.quantization.scale.size == 1
    )


def _quantization(tensor: Tensor) -> Quantization:
    assert tensor.quantization
    return tensor.quantization


def _params(tensor: Tensor) -> numerics.QuantParams:
    scale, zero_point, *_ = _quantization(tensor)
    return numerics.QuantParams(scale[0], int(zero_point[0]), tensor.dtype)


def rule_of(op: Operator, runtime: Runtime) -> str:
    """The rounding, or the kind of rsqrt, that the runtime was seen to use; docs/arithmetic.md has the table."""
    if op.kind == "RSQRT":
        return runtime.rsqrt
    dtype, bias, is_dense = op.outputs[0].dtype, op.input(2), op.kind == "FULLY_CONNECTED"
    if runtime.kernels == "default":
        weights = op.operand(1)
        if dtype != "int16" and (weights.dtype != "int4" or (is_dense and weights.shape[-1] % 2 == 0)):
            return "fp32"  # XNNPACK takes it
        if dtype != "int16" or (bias.dtype == "int32" if bias else is_dense):
            is_narrow = op.kind == "DEPTHWISE_CONV_2D" and weights.shape[-1] < _LANES
            return "double" if is_narrow or (op.kind == "CONV_2D" and is_grouped(op)) else "up-up"
    if runtime.is_litert and is_dense:
        return "float64"
    return "wide" if dtype == "int16" and (bias is None or bias.dtype == "int64") else "double"


def output_stage(op: Operator, rounding: str) -> Stage:
    source, weights, result = map(_quantization, (op.operand(0), op.operand(1), op.outputs[0]))
    dtype, zero_point = op.outputs[0].dtype, int(result.zero_point[0])
    # XNNPACK forms the scale in float32 throughout, and TFLite's uint8 kernels only its product.
    product = source.scale * (weights.scale if rounding == "fp32" or dtype == "uint8" else weights.scale.astype(float))
    scale = product / (result.scale if rounding == "fp32" else result.scale.astype(float))
    limits = np.array(record_of(op.activation).flat_outside or EVERYTHING, np.float32) / result.scale
    low, high = np.clip(round_away(limits.clip(-1e6, 1e6)) + zero_point, *code_range(dtype)).astype(int).tolist()
    return Stage(scale.astype(float), zero_point, dtype, rounding, (low, high))


def find_layer(model: Model, wanted: str) -> tuple[Graph, Operator]:
    """By the full or short name of its output, or by its index in the first graph."""
    found = [(graph, index, op) for graph in model.entry_graphs() for index, op in enumerate(graph.operators)]
    names = short_names(model)
    short = {op: names[op.outputs[0]] for *_, op in found if op.outputs}
    named = [(graph, op) for graph, _, op in found if wanted in (op.name, short.get(op))]
    named = named or [(graph, op) for graph, index, op in found if graph is model.graphs[0] and str(index) == wanted]
    named = [(graph, layer_behind(op, graph.producers())) for graph, op in named]
    if len(named) != 1:
        cause = f"has {len(named)} operators named {wanted!r}" if named else f"has no operator {wanted!r}"
    elif reason := refusal(named[0][1]):
        cause = f"has the operator {wanted!r}, but it {reason}"
    else:
        return named[0]
    layers = [f"  {index}  {op.kind}  {short[op]}" for _, index, op in found if not refusal(op)]
    remedy = "Choose by index or name:" if layers else "It has no integer layer; quantize it with data first."
    raise UsageError(
        f"{model.path} {cause}. {remedy}", *layers[:_LAYERS_LISTED], *["  ..."] * (len(layers) > _LAYERS_LISTED)
    )


class Replay:
    def __init__(self, model: Model, graph: Graph, op: Operator, runtime: str) -> None:
        self._model, self._graph, self._op, self._runtime = model, graph, op, RUNTIMES[runtime]
        self.rule = rule_of(op, self._runtime)
        bias = op.input(2)
        self._bias = bias.array().reshape(-1).astype(np.int64) if bias else np.zeros(1, np.int64)
        self._weights = centred(op.operand(1), op.operand(1).array()) if op.kind != "RSQRT" else None

    def steps(self, samples: SampleSet) -> Iterator[Step]:
        """The layer's input is what the runtime itself computes, so each layer is judged on its own."""
        source, result = self._op.operand(0), self._op.outputs[0]
        model, outputs = self._with_layer_exposed(is_ordered(samples))
        with Program(model) as program:
            runner = _KeepingInputs(self._runtime.open(program))
            for values in run_samples(runner, samples):
                # Where a tensor is listed twice, the later one wins.
                seen = dict(zip([*self._graph.inputs, *outputs], [*runner.sample, *values], strict=True))
                inputs, runtime_codes = (to_stored(tensor, seen[tensor]) for tensor in (source, result))
                accumulators = self._accumulate(inputs, runtime_codes.shape)
                codes = self.codes(inputs, accumulators, self.rule)
                if (self._op.kind, self.rule) == ("DEPTHWISE_CONV_2D", "up-up"):
                    rest = np.s_[..., codes.shape[-1] // _LANES * _LANES :]
                    codes[rest] = self.codes(inputs, accumulators, "double")[rest]
                yield Step(inputs, accumulators, codes, runtime_codes.reshape(codes.shape))

    def codes(self, inputs: Array, accumulators: Array, rule: str) -> Array:
        if self._weights is None:
            return numerics.rsqrt(inputs, _params(self._op.operand(0)), _params(self._op.outputs[0]), rule)
        return numerics.requantize(accumulators, **output_stage(self._op, rule)._asdict())

    def codes_by_rule(self, inputs: Array, accumulators: Array) -> dict[str, Array]:
        """Under every rule that can take these values."""
        found = {}
        for rule in RSQRT_RULES if self._weights is None else ROUNDINGS:
            with suppress(UsageError):
                found[rule] = self.codes(inputs, accumulators, rule)
        return found

    def parameters(self) -> dict[str, object]:
        """What another implementation needs in order to get from the accumulators to the codes."""
        ports = {"input": _params(self._op.operand(0)), "output": _params(self._op.outputs[0])}
        found = {f"{side}_{key}": getattr(port, key) for side, port in ports.items() for key in ("scale", "zero_point")}
        if self._weights is None:
            return found
        stage = output_stage(self._op, self.rule)
        multiplier, left_shift = numerics.quantize_multiplier(stage.scale)
        fixed_point = {"multiplier": multiplier, "right_shift": -left_shift}
        return found | {"bias": self._bias, "scale": stage.scale, **fixed_point, "bounds": stage.bounds}

    def _accumulate(self, inputs: Array, shape: tuple[int, ...]) -> Array:
        if self._weights is None:
            return np.empty(0, np.int32)
        source = self._op.operand(0)
        sums = (accumulate(self._op, centred(source, inputs), self._weights) + self._bias).reshape(shape)
        # A sum that leaves int32 is kept whole, so that the output stage refuses it where the kernel would wrap.
        narrow = sums.astype(np.int32)
        return narrow if source.dtype != "int16" and np.array_equal(narrow, sums) else sums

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
