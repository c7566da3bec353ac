"""One record a target: its defaults, and what it refuses or silently gets wrong."""

from qtool.targets.litert import LiteRT
from qtool.targets.micro import EthosU, TFLiteMicro
from qtool.targets.one import One, Onert, OnertMicro
from qtool.targets.target import Target, WeightForm

TARGETS: dict[str, Target] = {kind.name: kind() for kind in (LiteRT, TFLiteMicro, EthosU, One, Onert, OnertMicro)}

__all__ = ["TARGETS", "Target", "WeightForm"]
