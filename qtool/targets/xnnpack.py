"""What XNNPACK, LiteRT's default delegate, takes, and what each operator costs with and without it.

The tests hold each claim against the real delegate.
"""

from __future__ import annotations

from qtool.model import Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.targets.costs import Costs, Kernel
from qtool.targets.cpus import WITH_FLOAT16
from qtool.targets.kernels import kernel_table
from qtool.targets.rates import MATRIX, Work, forms_of, rate_for, work_of
from qtool.transforms.legalize.large_filters import in_parts

DELEGATED = kernel_table(
    {
        "float32 int8 uint8 dynamic": "BATCH_MATMUL CONV_2D FULLY_CONNECTED TRANSPOSE_CONV",
        "float32 int8 uint8": """
            ADD CONCATENATION DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN MUL PAD
            QUANTIZE REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR SLICE SPACE_TO_DEPTH SPLIT STRIDED_SLICE SUB SUM TANH
            TRANSPOSE
        """,
        "float32 int8": "ELU",
        "float32": """
            ABS AVERAGE_POOL_2D CEIL COS DIV EXP FLOOR GELU HARD_SWISH LOG MAXIMUM MINIMUM NEG PRELU RELU RELU6
            RELU_N1_TO_1 ROUND RSQRT SIN SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE
        """,
    }
)
MOST_CONCATENATED = 5
_BLOCK = 32  # int4 blocks are multiples of this


class Xnnpack(Costs):
    delegate = "XNNPACK"

    def is_delegated(self, kernel: Kernel) -> bool:
        op, precision, weights, *_ = kernel
        computes_in = "float32" if precision == "weight-only" else precision
        if computes_in not in DELEGATED.get(op.kind, ()) or not _takes_operands(op, computes_in):
            return False
        if weights and weights.dtype in ("int4", "int2"):
            is_dense = op.kind == "FULLY_CONNECTED" and precision != "weight-only"
            return is_dense and op.operand(1).shape[-1] % 2 == 0 and weights.block_size % _BLOCK == 0
        return True

    def nanoseconds(self, kernel: Kernel) -> float:
        if not (work := work_of(kernel.op)):
            return 0.0
        is_delegated = self.is_delegated(kernel)
        if kernel.is_split and is_delegated:
            return sum(self.nanoseconds(Kernel(op, "float32")) for op in in_parts(kernel.op))
        if has_trait(kernel.op, Trait.CONVERTS):
            return self.conversion(kernel.op.outputs[0], "int8" if is_delegated else "int16")
        rate, factor = rate_for(self.cpu, forms_of(kernel, work, is_delegated, self.arithmetic), work.names)
        time = factor * rate.nanoseconds(work)
        if kernel.is_rescaled:
            time += self.nanoseconds(Kernel(Operator("MUL", [*kernel.op.outputs], kernel.op.outputs), "float32"))
        return time

    def ends_float16(self, kernel: Kernel) -> bool:
        if (self.cpu, self.arithmetic, kernel.precision) != (WITH_FLOAT16, "float16", "dynamic"):
            return False
        work = work_of(kernel.op)
        return work is not None and MATRIX in work.names

    def conversion(self, tensor: Tensor, dtype: str) -> float:
        work = Work(("conversion",), tensor.as_sampled().size)
        rate, factor = rate_for(self.cpu, ("undelegated int8" if dtype == "int16" else "int8",), work.names)
        return factor * rate.nanoseconds(work)


def _takes_operands(op: Operator, precision: str) -> bool:
    data = [op.operand(position) for position in record_of(op).data_inputs(op)]
    if any(tensor.dtype != "float32" and not tensor.quantization for tensor in data + op.outputs):
        return False  # indices and the like
    if op.activation != "NONE" and not has_trait(op.activation, Trait.FUSIBLE):
        return False
    settings = [tensor for tensor in op.operands if tensor.dtype in ("int32", "int64") and not tensor.quantization]
    if not all(tensor.is_constant for tensor in settings):
        return False
    match op.kind:
        case "BATCH_MATMUL" if precision in ("int8", "uint8"):
            # Weights are symmetric. An activation hardly ever is.
            right = op.operand(1)
            return not right.quantization.zero_point.any() if right.quantization else right.is_constant
        case "CONCATENATION":
            return 2 <= len(op.inputs) <= MOST_CONCATENATED
        case "SPLIT":
            return 2 <= len(op.outputs) <= 4
        case "STRIDED_SLICE":
            masks = ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
            return not any(map(op.options.get, masks)) and bool((op.operand(3).array() == 1).all())
        case "SOFTMAX":
            return bool(op.options.get("beta") == 1)
        case "LEAKY_RELU":
            return bool(abs(op.options.get("alpha", 0)) >= (1e-30 if precision == "float32" else 1 / 256))
        case "QUANTIZE" | "DEQUANTIZE":
            return len({tensor.dtype for tensor in data + op.outputs} - {"float32"}) == 1
    return True


XNNPACK = Xnnpack()
