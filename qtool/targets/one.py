"""Samsung's ONE compiler."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from qtool.model import Model, Operator
from qtool.operators import record_of
from qtool.targets.finding import Finding
from qtool.targets.kernels import kernel_table
from qtool.targets.quirks import Quirk
from qtool.targets.target import Target
from qtool.targets.view import OperatorView
from qtool.targets.weight_schemes import FormTable

# What its importer reads.
_KERNELS = kernel_table(
    {
        "float32 int16 uint8": """
            ABS ADD ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION
            CONV_2D COS DEPTHWISE_CONV_2D DEPTH_TO_SPACE DIV ELU EQUAL EXP EXPAND_DIMS FILL FULLY_CONNECTED GATHER
            GATHER_ND GELU GREATER GREATER_EQUAL HARD_SWISH INSTANCE_NORM L2_NORMALIZATION LEAKY_RELU LESS LESS_EQUAL
            LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 POW PRELU
            REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
            RESIZE_NEAREST_NEIGHBOR REVERSE_V2 RMS_NORM ROPE RSQRT SELECT SELECT_V2 SHAPE SLICE SOFTMAX
            SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM
            TANH TILE TOPK_V2 TRANSPOSE TRANSPOSE_CONV UNPACK
        """,
        "float32": """
            BCQ_FULLY_CONNECTED BCQ_GATHER BIDIRECTIONAL_SEQUENCE_LSTM CAST CEIL CUMSUM DENSIFY DEQUANTIZE FAKE_QUANT
            FLOOR FLOOR_DIV FLOOR_MOD GRU IF L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOG LOGICAL_AND LOGICAL_NOT
            LOGICAL_OR MATRIX_DIAG MATRIX_SET_DIAG NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 ONE_HOT QUANTIZE RANGE
            RANK REDUCE_ANY REVERSE_SEQUENCE ROUND SCATTER_ND SEGMENT_SUM SIGN SIN SPARSE_TO_DENSE SVDF
            UNIDIRECTIONAL_SEQUENCE_LSTM UNIQUE WHERE WHILE ZEROS_LIKE
        """,
    }
)
# ONE's own quantizer ties the scales of these alone; its other kernels rescale.
_COPYING_KINDS = ("RESHAPE", "TRANSPOSE", "GATHER", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK")
_CHANNEL_CONSTANTS = {"PRELU": (1,), "RMS_NORM": (1,), "INSTANCE_NORM": (1, 2)}


def _cast_types(op: Operator) -> dict[str, str]:
    return {"in_data_type": op.operand(0).dtype, "out_data_type": op.outputs[0].dtype}


_QUIRKS = (
    Quirk(
        "CAST",
        lambda op: bool(op.options) and op.options != _cast_types(op),
        "ONE refuses a CAST whose options name other types than its tensors have",
    ),
    Quirk("CAST", lambda op: op.options != _cast_types(op), None, lambda _, op: [op.replace(options=_cast_types(op))]),
    Quirk("BIDIRECTIONAL_SEQUENCE_LSTM", lambda op: len(op.outputs) != 2, "ONE refuses {kind} with merged outputs"),
)


class OneScheme(Target):
    format = "circle"
    simulated = True
    narrow_slopes = False
    mode_with_data = "uint8"
    mode_without_data = "weight-only"
    granularity = "per-tensor"

    def fixed_output(self, op: Operator, dtype: str) -> tuple[float, int] | None:
        if op.kind == "SOFTMAX" and dtype != "int8":
            return (1 / 255 if dtype == "uint8" else 1 / 32767), 0
        return super().fixed_output(op, dtype)


class One(OneScheme):
    name = "one"
    title = "ONE"
    imports = ("tflite",)
    kernels = _KERNELS
    quirks = _QUIRKS
    float_only: frozenset[str] = frozenset()
    mixes_types = True
    modes = ("uint8", "int16", "weight-only", "float16")
    int4_modes = ("weight-only",)
    # The unsigned forms beside int16 activations are those that TICO writes.
    weight_schemes: ClassVar[FormTable] = {
        "uint8": {"BATCH_MATMUL": "u8t", "GATHER": "u8t", "*": "u8c u8t u4c u4t"},
        "int16": {"BATCH_MATMUL": "16t", "GATHER": "16t", "*": "16c u4c u4t"},
        "weight-only": {"*": "8c 8t u8c u8t 4c 4t u4c u4t 16c 16t float16t"},
    }
    conversions: ClassVar = {
        "float32": ("uint8", "int16"),
        "float16": ("float32",),
        "uint8": ("float32", "uint8", "int16"),
        "int16": ("float32", "uint8", "int16"),
    }

    def precisions(self, op: Operator) -> tuple[str, ...]:
        return ("float32",) if op.kind == "CUSTOM" else super().precisions(op)  # it passes those on as they are

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return op.kind not in (*_COPYING_KINDS, "SOFTMAX", "LOGISTIC", "TANH")

    def channel_constants(self, op: Operator, dtype: str, granularity: str) -> tuple[int, ...]:
        per_channel = dtype == "int16" or granularity == "per-channel"
        return _CHANNEL_CONSTANTS.get(op.kind, ()) if per_channel else ()

    def model_findings(self, model: Model) -> Iterator[Finding]:
        """Only the layers' weights give away the model's granularity. One that is widened to int16 has its own."""
        views = [OperatorView(op, self) for op in model.operators()]
        narrow = (view for view in views if record_of(view.op).is_layer and view.precision != "int16")
        weights = (tensor for view in narrow for tensor in view.weights)
        per_channel = any(tensor.quantization and tensor.quantization.per_channel for tensor in weights)
        for view in (view for view in views if view.precision in ("uint8", "int16")):
            positions = self.channel_constants(view.op, view.precision, "per-channel" if per_channel else "per-tensor")
            for tensor in map(view.op.operand, positions):
                if tensor.quantization and (tensor.quantization.scale.size,) != (tensor.shape[-1:] or (1,)):
                    message = f"ONE's verifier needs this constant of {view.precision} {view.op.kind} per channel"
                    yield view.finding("error", "weight-form", message, view.requantize, tensor)


ONE = One()
