"""The accuracy techniques, in the order in which they are applied."""

from qtool.quantizer.techniques.clipping import CLIPPING
from qtool.quantizer.techniques.equalization import EQUALIZATION
from qtool.quantizer.techniques.gating import GATES
from qtool.quantizer.techniques.gptq.layerwise import GPTQ
from qtool.quantizer.techniques.headroom import HEADROOM
from qtool.quantizer.techniques.input_grids import INPUT_GRIDS
from qtool.quantizer.techniques.rotation import ROTATION
from qtool.quantizer.techniques.smoothing import SMOOTHING

TECHNIQUES = [
    GATES,
    EQUALIZATION,
    INPUT_GRIDS,
    SMOOTHING,
    ROTATION,
    HEADROOM,
    CLIPPING,
    GPTQ,
]
