"""LiteRT, with and without XNNPACK."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterator, Set
from pathlib import Path
from typing import ClassVar

from qtool import formats
from qtool.errors import UsageError
from qtool.model import Graph, Model, Operator, Tensor
from qtool.operators import RECORDS, record_of
from qtool.runtime import runtimes
from qtool.runtime.litert import Session
from qtool.targets import litert_rules
from qtool.targets.finding import Finding
from qtool.targets.kernels import kernel_table
from qtool.targets.target import STATIC
from qtool.targets.tflite_kernels import TFLiteKernels
from qtool.targets.weight_forms import FormTable
from qtool.targets.xnnpack import XNNPACK
from qtool.transforms.respell.gather_as_lookup import gather_as_lookup
from qtool.transforms.respell.spellings import matmuls_as_dense
from qtool.transforms.statistics import Statistics

_KERNELS = kernel_table(
    {
        "float32 int8 int16 uint8 dynamic": "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
        "float32 int8 int16 dynamic": "BATCH_MATMUL",
        "float32 int8 int16 uint8": """
            ADD ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION DIV DYNAMIC_UPDATE_SLICE
            EQUAL EXPAND_DIMS FILL GATHER GATHER_ND GELU GREATER GREATER_EQUAL LEAKY_RELU LESS LESS_EQUAL LOGISTIC
            MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NOT_EQUAL PACK PAD PADV2 PRELU READ_VARIABLE REDUCE_MAX
            REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SHAPE
            SLICE SOFTMAX SPACE_TO_BATCH_ND SPLIT SPLIT_V SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TOPK_V2 TRANSPOSE
            UNPACK
        """,
        "float32 int8 uint8 dynamic": "EMBEDDING_LOOKUP LSTM",
        "float32 int8 dynamic": "SVDF UNIDIRECTIONAL_SEQUENCE_LSTM",
        "float32 int8 int16": "ABS EXP LOG REDUCE_PROD RSQRT SQRT",
        "float32 int8 uint8": """
            ARG_MAX ARG_MIN DEPTH_TO_SPACE HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX RELU_0_TO_1 RELU_N1_TO_1
            SPACE_TO_DEPTH
        """,
        "float32 dynamic": "BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN RNN UNIDIRECTIONAL_SEQUENCE_RNN",
        "float32 int16": "NEG",
        "float32 int8": "ELU SQUARED_DIFFERENCE",
        "float32": "ADD_N COS POW SIN SQUARE WHERE",
    }
)


class LiteRT(TFLiteKernels):
    name = "litert"
    title = "LiteRT"
    runtime = runtimes.LITERT
    costs = XNNPACK
    reads_sparse_weights = True
    mode_without_data = "dynamic"
    wider_types: tuple[str, ...] = ("float32",)  # XNNPACK takes no int16, so float is the faster of the two
    modes = ("int8", "int16", "uint8", "dynamic", "weight-only", "float16")
    int4_modes = ("int8", "int16", "dynamic", "weight-only")
    block_modes = ("dynamic",)
    weight_forms: ClassVar[FormTable] = {
        "int8": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c 8t 4c 4t",
            "FULLY_CONNECTED": "8c 8t 4c 4t 2c 2t",
            "TRANSPOSE_CONV": "8c 8t",
            "*": "8t",
        },
        "int16": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c 8t",
            "FULLY_CONNECTED": "8c 8t 4c 4t 2c 2t 16c 16t",
            "TRANSPOSE_CONV": "8c 8t",
            "BATCH_MATMUL": "8t 16t",
            "*": "16t",
        },
        "uint8": {"*": "u8t"},
        "dynamic": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c",
            "FULLY_CONNECTED": "8c 8t u8t 4c 4t 4b 2c 2t",
            "TRANSPOSE_CONV": "8c 8t",
            "BATCH_MATMUL": "8c 8t",
            "EMBEDDING_LOOKUP": "8c 8t u8t 4c 4t 4b 2c 2t 2b",
            "*": "8t u8t",
        },
        "weight-only": {"*": "8c 8t u8c u8t 4c 4t 2c 2t 16t float16t"},
    }
    conversions: ClassVar = {
        "float32": ("int8", "uint8", "int16"),
        "float16": ("float32",),
        "int8": ("float32", "int8", "uint8", "int16"),
        "uint8": ("float32", "int8", "uint8", "int16"),
        "int16": ("float32", "int8", "int16", "int32"),
        "int32": ("int8", "int16"),
    }

    kernels = _KERNELS
    miscomputed: ClassVar = {"EMBEDDING_LOOKUP": ("int16",), "NEG": ("int8",), "WHERE": ("int8", "uint8")}
    float_only = TFLiteKernels.float_only | {"CUMSUM", "ZEROS_LIKE"}
    operator_rules = (litert_rules.version, litert_rules.scatter)
    integer_rules = (*TFLiteKernels.integer_rules, litert_rules.xnnpack_sums, litert_rules.xnnpack_output_stage)

    def precisions(self, op: Operator) -> tuple[str, ...]:
        """LiteRT defines the format, so it runs any other kind in float. Each result is loaded on it to make sure."""
        return super().precisions(op) if op.kind in RECORDS else ("float32",)

    def validate(
        self, mode: str, weights: str, block_size: int, granularity: str, input_type: str, output_type: str
    ) -> None:
        super().validate(mode, weights, block_size, granularity, input_type, output_type)
        if mode == "uint8" and granularity == "per-channel":
            raise UsageError("LiteRT runs uint8 weights only per tensor. Use --mode int8 or --granularity per-tensor.")

    def accepted_forms(self, op: Operator, precision: str) -> list[str]:
        forms = super().accepted_forms(op, precision)
        if op.kind == "EMBEDDING_LOOKUP" and precision == "dynamic" and math.prod(op.operand(1).shape[-1:]) % 2:
            return [code for code in forms if "8" in code]  # the kernel takes each row to start on a whole byte
        return forms

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return (op.kind == "TANH" and dtype != "int16") or super().tolerates(op, dtype)

    def lower(self, graph: Graph, mode: str, stats: Statistics, keep: Set[Tensor]) -> None:
        if mode in ("dynamic", "weight-only"):
            gather_as_lookup(graph, keep)
            matmuls_as_dense(graph, stats, keep)

    def needs_simulation(self, model: Model) -> bool:
        return False

    def load(self, model: Model, path: str | None) -> Iterator[str]:
        """Not through `Program`, which would first replace the operators that LiteRT lacks."""
        with tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True) as scratch:
            file = Path(path) if path else Path(scratch, "model.tflite")
            if not path:
                formats.save(model, file)
            for kernels, name in (("builtin", "LiteRT"), ("default", "LiteRT with XNNPACK")):
                Session(file, model.graphs[0], kernels, False, model.path)
                yield name

    def weight_findings(self, model: Model) -> Iterator[Finding]:
        yield from litert_rules.overwritten_tensors(model)
        yield from litert_rules.lowest_weight_codes(model)
        yield from litert_rules.per_channel_int16_weights(model)
        yield from litert_rules.slow_kernels(model)


LITERT = LiteRT()


def is_foreign_to_litert(model: Model) -> bool:
    """Whether it has quantized operators that LiteRT lacks, or would run without complaint and wrongly."""
    return any(_lacks_kernel(op) or (model.format == "circle" and _has_foreign_weights(op)) for op in model.operators())


def _lacks_kernel(op: Operator) -> bool:
    result = op.outputs[0] if op.kind in RECORDS and op.outputs else None
    return bool(result and result.quantization and result.dtype in STATIC and LITERT.kernel_fault(op, result.dtype))


def _has_foreign_weights(op: Operator) -> bool:
    """ONE's schemes have int16 weights, and unsigned ones with a zero point for each channel."""
    role = record_of(op).weights
    weights = op.input(role.position) if role else None
    if not (weights and weights.is_constant and weights.quantization):
        return False
    unsigned, is_hybrid = weights.dtype.startswith("u"), not op.outputs[0].quantization
    return weights.dtype == "int16" or (unsigned and (weights.quantization.per_channel or is_hybrid))
