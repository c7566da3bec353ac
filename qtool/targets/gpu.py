"""LiteRT's GPU accelerator, which must take the whole graph and computes in float16."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Set
from typing import ClassVar

from qtool.errors import GateError
from qtool.model import Graph, Model, Operator, Tensor
from qtool.operators import record_of
from qtool.runtime import gpu
from qtool.targets import gpu_hazards
from qtool.targets.finding import Finding
from qtool.targets.gpu_quirks import DOUBTS, QUIRKS
from qtool.targets.kernels import kernel_table
from qtool.targets.litert import LITERT
from qtool.targets.tflite_kernels import TFLiteKernels
from qtool.targets.weight_schemes import FormTable, WeightScheme
from qtool.transforms.canonicalize.fold_constants import real_slabs
from qtool.transforms.legalize import float16_limits, poles
from qtool.transforms.legalize.gather_as_lookup import gather_as_lookup
from qtool.transforms.legalize.spellings import matmuls_as_dense, repeat_slopes
from qtool.transforms.legalize.steps import MOST_AXES
from qtool.transforms.legalize.windows import keep_apart
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import possible_outputs

_KERNELS = kernel_table(
    {
        "float32 int8 dynamic": "CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
        "float32 dynamic": "BATCH_MATMUL EMBEDDING_LOOKUP",
        "float32 int8": """
            ADD AVERAGE_POOL_2D CONCATENATION GATHER HARD_SWISH LEAKY_RELU LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM
            MUL PAD PRELU RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE SOFTMAX STRIDED_SLICE SUB
            TANH TRANSPOSE
        """,
        "float32": """
            ABS ADD_N ARG_MAX ATAN2 CAST CEIL COS CUMSUM DEPTH_TO_SPACE DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EQUAL
            EXP FLOOR FLOOR_DIV FLOOR_MOD GELU GREATER GREATER_EQUAL LESS LESS_EQUAL LOG LOGICAL_AND LOGICAL_NOT
            LOGICAL_OR MIRROR_PAD NEG NOT_EQUAL ONE_HOT PACK PADV2 POW QUANTIZE REDUCE_ALL REDUCE_ANY REDUCE_MAX
            REDUCE_MIN REDUCE_PROD RELU_N1_TO_1 REVERSE_V2 ROUND RSQRT SELECT SELECT_V2 SIGN SIN SPACE_TO_DEPTH SPLIT
            SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STABLEHLO_COMPOSITE SUM TILE TOPK_V2 UNPACK
        """,
    }
)
_ACTIVATION_TYPES = ("float32", "float16", "int32", "int8", "uint8", "bool")
# Below this peak, an int8 scale keeps fewer than four bits in float16. Float weights then lose less.
_SMALLEST_WEIGHTS = 127 * 2.0**-20


class Gpu(TFLiteKernels):
    name = "gpu"
    title = gpu.TITLE
    runtime = gpu.WHOLE_GPU
    static_memory = True
    calls_any_signature = True
    needs_ranges = True
    mode_with_data = "dynamic"  # it only imitates integer activations, by rounding floats after each operator
    mode_without_data = "dynamic"
    wider_types = ("float32",)
    modes = ("dynamic", "float16", "int8")
    int4_modes = ("dynamic",)
    block_modes = ("dynamic",)
    kernels = _KERNELS
    quirks = QUIRKS
    weight_schemes: ClassVar[FormTable] = {
        "int8": {"*": "8c 8t"},
        "dynamic": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c",
            "FULLY_CONNECTED": "8c 8t 4c 4t 4b",
            "EMBEDDING_LOOKUP": "8c 8t 4c 4t 4b",
            "*": "8c 8t",
        },
        "weight-only": {"EMBEDDING_LOOKUP": "8c 8t", "GATHER": "8c 8t", "*": "8c 8t float16t"},
    }
    conversions: ClassVar = {
        "float32": ("int8", "uint8"),
        "int8": ("float32", "int8", "uint8"),
        "uint8": ("float32", "int8", "uint8"),
    }

    def operand_fault(self, op: Operator, precision: str) -> str | None:
        for tensor in (tensor for tensor in op.operands + op.outputs if not tensor.is_constant):
            if tensor.dtype not in _ACTIVATION_TYPES:
                return f"the GPU has no {tensor.dtype} tensors"
            if len(tensor.shape) > MOST_AXES:
                return f"the GPU runs {op.kind} on at most four axes"
        return super().operand_fault(op, precision)

    def accepted_forms(self, op: Operator, precision: str) -> list[str]:
        """Applications fall back on the CPU, so that must run them too."""
        on_cpu = LITERT.accepted_forms(op, precision)
        return [code for code in super().accepted_forms(op, precision) if code in on_cpu]

    def weight_scheme(
        self, op: Operator, precision: str, weights: str, granularity: str, block_size: int
    ) -> WeightScheme | None:
        if precision == "dynamic" and record_of(op).is_layer and _are_tiny(op.operand(1)):
            return None
        return super().weight_scheme(op, precision, weights, granularity, block_size)

    def why_unpacked(self, op: Operator) -> str | None:
        """The GPU computes both forms alike."""
        if op.kind == "DEPTHWISE_CONV_2D":
            return "a CPU that stands in for the GPU would round its uneven channels to one scale"
        return super().why_unpacked(op)

    def lower(self, graph: Graph, mode: str, stats: Statistics, keep: Set[Tensor]) -> None:
        repeat_slopes(graph)
        gather_as_lookup(graph, keep)
        matmuls_as_dense(graph, stats, keep)
        pools = set(_pools_without_their_zeros(graph))
        keep_apart(graph, stats, lambda _, reader: reader in pools)
        super().lower(graph, mode, stats, keep)
        float16_limits.fit_float16(graph, stats, keep)
        poles.guard_poles(graph, stats)
        if peaks := float16_limits.overflowing(graph, stats):
            tensor, peak = next(iter(peaks.items()))
            raise GateError(
                f"{self.title} computes in float16, which ends at 65,504, and {tensor.name} reaches {peak:,.0f}.",
                "Nothing was written. Scale such values down before you export the model, or use --target litert.",
            )

    def finish(self, model: Model) -> list[str]:
        gpu_hazards.avoid_hazards(model)
        return []

    def needs_simulation(self, model: Model) -> bool:
        """A CPU rounds the input of each layer in dynamic range, and weights fitted to that suit the GPU less."""
        return True

    def model_findings(self, model: Model) -> Iterator[Finding]:
        yield from gpu_hazards.findings(model, "error", self.name)
        # To the accelerator, what a DEQUANTIZE makes of a constant is still a constant.
        unpacked = {op.outputs[0] for op in model.operators() if op.kind == "DEQUANTIZE" and op.operand(0).is_constant}
        for op in (op for op in model.operators() if op.kind == "BATCH_MATMUL" and op.operand(0) in unpacked):
            message = "The GPU needs a computed first operand in BATCH_MATMUL."
            remedy = "`qtool quantize --target gpu` makes it the second, unless a batch of matrices is broadcast."
            yield Finding("error", op.name, "operands", message, remedy, "run")

    def weight_findings(self, model: Model) -> Iterator[Finding]:
        remedy = f"Quantize the float model with `qtool quantize --target {self.name}`."
        for graph in model.graphs:
            for op in float16_limits.infinite_products(graph):
                message = "It multiplies by a constant that is infinite in float16, which makes NaN of a zero."
                yield Finding("error", op.name, "float16-range", message, remedy, "run")
            for op, doubt in itertools.product(graph.operators, DOUBTS):
                if doubt.fault and doubt.concerns(op, "float32"):
                    message = f"The GPU {doubt.fault.format(kind=op.kind)}."
                    yield Finding("warning", op.name, "gpu", message, remedy, "run")
            for op in _pools_without_their_zeros(graph):
                message = f"The GPU merges a PAD into this {op.kind}, which then leaves out the zeros."
                yield Finding("warning", op.name, "gpu", message, remedy, "run")
            for op in poles.spoiling_poles(graph):
                message = f"The GPU fills its channels up with zeros. If {op.kind} meets one, a later sum becomes NaN."
                yield Finding("warning", op.name, "gpu", message, remedy, "run")


def _pools_without_their_zeros(graph: Graph) -> Iterator[Operator]:
    """As PyTorch's padded average is exported. After a ReLU, a maximum is the same without them."""
    producers = graph.producers()
    for pool in (op for op in graph.operators if op.kind in ("AVERAGE_POOL_2D", "MAX_POOL_2D")):
        if (pad := producers.get(pool.operand(0))) and pad.kind == "PAD":
            source = producers.get(pad.operand(0))
            if pool.kind == "AVERAGE_POOL_2D" or not source or possible_outputs(source)[0] < 0:
                yield pool


def _are_tiny(weights: Tensor) -> bool:
    return weights.is_constant and all(abs(slab).max(initial=0) < _SMALLEST_WEIGHTS for _, slab in real_slabs(weights))


GPU = Gpu()
