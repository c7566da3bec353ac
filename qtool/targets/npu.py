"""What NNAPI, the Edge TPU and most vendors' compilers share."""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import ClassVar

from qtool.model import Graph, Model, Operator, Tensor
from qtool.operators import RECORDS
from qtool.targets.finding import Finding
from qtool.targets.kernels import kernel_table
from qtool.targets.quirks import Quirk, four_axes_quirks, has_many_axes, is_grouped, shared_quirks
from qtool.targets.tflite_kernels import TFLiteKernels
from qtool.targets.view import OperatorView
from qtool.targets.weight_schemes import FormTable
from qtool.transforms import layers
from qtool.transforms.editing import has_constant_parameters
from qtool.transforms.legalize import fewer_axes, windows
from qtool.transforms.statistics import Statistics

_COMMON = kernel_table(
    {
        "int8": """
            ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS FULLY_CONNECTED L2_NORMALIZATION
            LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL PAD PADV2 PRELU REDUCE_MAX REDUCE_MIN RELU RELU6 RELU_N1_TO_1
            RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX SPACE_TO_DEPTH SPLIT SQUARED_DIFFERENCE
            SQUEEZE STRIDED_SLICE SUB TANH TRANSPOSE TRANSPOSE_CONV
        """
    }
)
# Only some NPUs have these. The others leave them to the CPU, which has an int8 kernel for each.
_RARE = kernel_table({"int8": "ARG_MAX ARG_MIN BATCH_MATMUL EXP GATHER GATHER_ND LOG LOG_SOFTMAX"})
# The highest version allowed is the first that has int8, or a later one that adds an option in common use.
_LATER = {"FULLY_CONNECTED": 5, "MUL": 3, "RESIZE_BILINEAR": 3, "RESIZE_NEAREST_NEIGHBOR": 3, "TRANSPOSE_CONV": 3}
_VERSIONS = {kind: RECORDS[kind].versions[0] for kind in _COMMON | _RARE} | _LATER

_QUIRKS = (
    *(quirk for quirk in shared_quirks("an NPU") if _RARE.keys().isdisjoint(quirk.kinds.split())),
    Quirk("CONV_2D", is_grouped, "an NPU has no grouped CONV_2D", windows.split_groups),
    Quirk("TRANSPOSE_CONV", lambda op: op.activation != "NONE", None, windows.separate_activation),
    Quirk("FULLY_CONNECTED", lambda op: len(op.outputs[0].shape) != 2, None, fewer_axes.dense),
    Quirk(
        "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED",
        lambda op: layers.bias_of(op) is None,
        "an NPU needs a bias in {kind}",
        windows.zero_bias,
    ),
    Quirk(
        """
        CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED MEAN PAD PADV2 PRELU REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR SLICE STRIDED_SLICE TRANSPOSE
        """,
        lambda op: not has_constant_parameters(op),
        "an NPU needs constant weights and parameters in {kind}",
    ),
    Quirk("RESHAPE", lambda op: op.input(1) is None, "an NPU needs the new shape of a RESHAPE as an operand"),
    *four_axes_quirks("an NPU"),
    Quirk("BATCH_MATMUL", has_many_axes, "an NPU runs {kind} on at most four axes", fewer_axes.matrix_product),
)


def _version(view: OperatorView) -> Iterator[Finding]:
    op = view.op
    if op.version > (highest := _VERSIONS.get(op.kind, op.version)):
        message = f"an NPU's compiler may refuse {op.kind} above version {highest}, and this has {op.version}"
        yield view.finding("error", "operator-version", message, view.requantize)


class Npu(TFLiteKernels):
    name = "npu"
    title = "an NPU"
    evidence = "read"
    reads_offset_buffers = False
    static_memory = True
    integer_io = True
    integer_only = True
    wider_types = ()
    modes = ("int8",)
    kernels: ClassVar = _COMMON | _RARE | {"QUANTIZE": ("float32",)}
    quirks = _QUIRKS
    keeps_scale = (*TFLiteKernels.keeps_scale, "RELU6")
    operator_rules = (_version,)
    weight_schemes: ClassVar[FormTable] = {"int8": {"FULLY_CONNECTED": "8t", "*": "8c 8t"}}
    conversions: ClassVar = dict.fromkeys(("int8", "uint8"), ("int8", "uint8"))

    def fallback(self, op: Operator, precision: str) -> str | None:
        return f"only some NPUs have {op.kind}" if op.kind in _RARE else None

    def lower(self, graph: Graph, mode: str, stats: Statistics, keep: Set[Tensor]) -> None:
        super().lower(graph, mode, stats, keep)
        for op in graph.operators:
            if op.kind in _VERSIONS:  # the float model's version may stand for a form that has just been mended
                op.version = min(op.version, 4 if op.kind == "FULLY_CONNECTED" else _VERSIONS[op.kind])

    def model_findings(self, model: Model) -> Iterator[Finding]:
        for graph in model.entry_graphs():
            for tensor in graph.inputs:
                if -1 in tensor.declared_shape[1:]:
                    message, remedy = "An NPU needs fixed shapes.", "Quantize the float model with --input-shape."
                    yield Finding("error", tensor.name, "dynamic-shape", message, remedy, self.evidence)


NPU = Npu()
