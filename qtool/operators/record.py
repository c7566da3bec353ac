"""What is known about one kind of operator, whichever runtime computes it."""

from __future__ import annotations

import math
from enum import Flag, auto
from typing import Literal, NamedTuple

from qtool.model import Operator

# free: the output has a range of its own. same: data inputs and outputs share their parameters.
# fixed: the kernel dictates the output's parameters. none: no output is quantized.
ScaleRule = Literal["free", "same", "fixed", "none"]
Range = tuple[float, float]

EVERYTHING = (-math.inf, math.inf)


class Trait(Flag):
    NONE = 0

    # What it does to values
    LINEAR = auto()  # an error in an input reaches the output in proportion
    ARITHMETIC = auto()  # a sum, difference or product of two inputs that broadcast
    ACTIVATION = auto()  # a function of each value alone that does not magnify its error
    CLAMPS = auto()  # it only limits values to `flat_outside`
    SCALE_COMMUTES = auto()  # f(s * x) = s * f(x) for each value and any s > 0, within `flat_outside`
    PER_CHANNEL = auto()  # it works on each channel of an image alone, and commutes with a factor for each
    AVERAGES = auto()  # its scale rule is "same", but its outputs are not a plain selection of its inputs
    SUMMARIZES = auto()  # the mean, sum or maximum over the axes that its second input names
    IGNORES_LOW_VALUES = auto()  # those far below the largest do not matter
    KEEPS_WHOLE_NUMBERS = auto()  # it can be part of computing an index in float
    COMPARES = auto()

    # Where it puts them
    RESHAPES = auto()  # the same values in the same order
    PERMUTES = auto()  # each value once, in another order
    CUTS = auto()  # some of its first input's values
    PADS = auto()
    JOINS = auto()
    VALUE_SHAPED = auto()  # the output's shape depends on the input's values

    # Its kernels
    FUSES_ACTIVATION = auto()  # integer kernels apply `fused_activation_function`
    FUSIBLE = auto()  # it can be another operator's fused activation
    RESCALES = auto()  # integer kernels limit the ratio of input scale to output scale
    HYBRID = auto()  # given quantized weights and float inputs, it computes as if the weights were dequantized
    ASYMMETRIC_INPUTS = auto()  # it has the option `asymmetric_quantize_inputs`
    NONNEGATIVE_INPUT = auto()  # integer kernels fail on a code below the zero point

    # Its part in the graph
    CONVERTS = auto()  # between float and integers, or between two encodings
    CONTROL_FLOW = auto()
    STATEFUL = auto()  # it touches a resource variable
    RANDOM = auto()
    CIRCLE_ONLY = auto()  # LiteRT lacks it, but can run its decomposition
    OPAQUE = auto()  # qtool cannot run it

    REORDERS = RESHAPES | PERMUTES


class WeightRole(NamedTuple):
    position: int
    bias: int | None
    channel_axis: int  # a negative one counts from the end

    def axis(self, op: Operator) -> int:
        """The axis of the weights that runs over output channels."""
        axis = self.channel_axis - 1 if op.options.get("adj_y") else self.channel_axis
        return axis % len(op.operand(self.position).shape)


class OperatorRecord(NamedTuple):
    scale_rule: ScaleRule = "none"
    versions: tuple[int, int] = (1, 1)  # with int8 and with int16 activations
    traits: Trait = Trait.NONE
    data: tuple[int, ...] | None = (0,)  # the inputs that are quantized like activations; None stands for all
    weights: WeightRole | None = None
    matrices: tuple[int, ...] = ()  # a recurrent operator's weights, which dynamic range quantizes per tensor
    axes: int | None = None  # the input that names the axes along which it works
    by_axis: tuple[int, ...] = ()  # the inputs that have an entry for each axis
    fixed: tuple[float, int] | None = None  # the scale and zero point of a fixed int8 output
    flat_outside: Range | None = None  # inputs beyond this give the same output as its ends
    decay: float | None = None  # it nears its two limits as exp(-decay * |x|)
    bounded: bool = False  # its outputs lie within -1..1
    pole: int | None = None  # the input at whose zero it is infinite
    hazard: str | None = None  # what it is part of, if 8 bits often destroy that: mixed precision tests those parts

    @property
    def is_layer(self) -> bool:
        """Whether it multiplies by weights and adds a bias."""
        return self.weights is not None and self.weights.bias is not None

    @property
    def weight_positions(self) -> tuple[int, ...]:
        return (self.weights.position,) if self.weights else self.matrices

    def data_inputs(self, op: Operator) -> list[int]:
        """The positions that are quantized like activations, whether constant or not."""
        data = self.data
        return [at for at, tensor in enumerate(op.inputs) if tensor and (data is None or at in data)]
