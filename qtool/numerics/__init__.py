"""Each runtime's quantization arithmetic, bit for bit. docs/arithmetic.md has the formulas.

Dtypes are strings, arrays go in and come out, and the last axis holds channels. The NumPy code here is the
specification; bulk work goes to the equal C kernels where they are built.
"""

from typing import TYPE_CHECKING

from qtool.lazy import on_first_use

if TYPE_CHECKING:
    from qtool.numerics.affine import dequantize, quantize
    from qtool.numerics.conversion import saturate
    from qtool.numerics.dynamic import DynamicParams, dynamic_params, quantize_rows
    from qtool.numerics.output_stage import OutputStage
    from qtool.numerics.params import QuantParams, choose_params
    from qtool.numerics.reciprocal_root import rsqrt
    from qtool.numerics.requantization import quantize_multiplier, requantize
    from qtool.numerics.schemes import quantize_tensor

__all__ = [
    "DynamicParams",
    "OutputStage",
    "QuantParams",
    "choose_params",
    "dequantize",
    "dynamic_params",
    "quantize",
    "quantize_multiplier",
    "quantize_rows",
    "quantize_tensor",
    "requantize",
    "rsqrt",
    "saturate",
]

# The quantizer needs two of these, and starts sooner without the rest.
__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "qtool.numerics.affine": ("dequantize", "quantize"),
        "qtool.numerics.conversion": ("saturate",),
        "qtool.numerics.dynamic": ("DynamicParams", "dynamic_params", "quantize_rows"),
        "qtool.numerics.output_stage": ("OutputStage",),
        "qtool.numerics.params": ("QuantParams", "choose_params"),
        "qtool.numerics.reciprocal_root": ("rsqrt",),
        "qtool.numerics.requantization": ("quantize_multiplier", "requantize"),
        "qtool.numerics.schemes": ("quantize_tensor",),
    },
)
