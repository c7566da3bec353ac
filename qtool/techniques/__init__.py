"""The accuracy techniques, in the order in which they are applied."""

from qtool.techniques.clipping import CLIPPING
from qtool.techniques.equalization import EQUALIZATION
from qtool.techniques.gating import GATES
from qtool.techniques.gptq.layerwise import GPTQ
from qtool.techniques.headroom import HEADROOM
from qtool.techniques.input_grids import INPUT_GRIDS
from qtool.techniques.rotation import NORMALIZED_ROTATION, ROTATION
from qtool.techniques.smoothing import SMOOTHING

TECHNIQUES = [
    GATES,
    EQUALIZATION,
    INPUT_GRIDS,
    SMOOTHING,
    NORMALIZED_ROTATION,
    ROTATION,
    HEADROOM,
    CLIPPING,
    GPTQ,
]
