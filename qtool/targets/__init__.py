"""One record a target: its defaults, and what it refuses or silently gets wrong."""

from qtool.targets.ethos_u import EthosU
from qtool.targets.finding import Finding
from qtool.targets.litert import LiteRT
from qtool.targets.micro import TFLiteMicro
from qtool.targets.one import One, Onert, OnertMicro
from qtool.targets.rules import findings
from qtool.targets.target import Bounds, Target
from qtool.targets.weight_forms import WeightForm

TARGETS: dict[str, Target] = {kind.name: kind() for kind in (LiteRT, TFLiteMicro, EthosU, One, Onert, OnertMicro)}

__all__ = ["TARGETS", "Bounds", "Finding", "Target", "WeightForm", "findings"]
