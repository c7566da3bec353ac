"""The accuracy techniques, in the order in which they are applied."""

from qtool.quantizer.techniques.clipping import CLIPPING
from qtool.quantizer.techniques.equalization import EQUALIZATION
from qtool.quantizer.techniques.gating import GATES
from qtool.quantizer.techniques.gptq.layerwise import GPTQ
from qtool.quantizer.techniques.headroom import HEADROOM
from qtool.quantizer.techniques.input_grids import INPUT_GRIDS
from qtool.quantizer.techniques.mixed_precision.dynamic_layers import DYNAMIC_LAYERS
from qtool.quantizer.techniques.mixed_precision.hazards import MIXED_PRECISION
from qtool.quantizer.techniques.mixed_precision.heads import FLOAT_HEADS
from qtool.quantizer.techniques.mixed_precision.loops import FLOAT_LOOPS
from qtool.quantizer.techniques.mixed_precision.state import WIDE_STATE
from qtool.quantizer.techniques.rotation import ROTATION
from qtool.quantizer.techniques.smoothing import SMOOTHING

TECHNIQUES = [
    GATES,
    EQUALIZATION,
    INPUT_GRIDS,
    FLOAT_LOOPS,
    FLOAT_HEADS,
    MIXED_PRECISION,
    WIDE_STATE,
    DYNAMIC_LAYERS,
    SMOOTHING,
    ROTATION,
    HEADROOM,
    CLIPPING,
    GPTQ,
]
