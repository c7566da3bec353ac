"""The values that options can take. It imports nothing heavy, since the command line needs them for its help."""

from qtool.evaluation.tasks import TASKS
from qtool.options.efforts import EFFORTS
from qtool.targets import TARGETS
from qtool.targets.cpus import CPU_NAMES
from qtool.targets.litert_releases import RELEASES
from qtool.targets.modes import STATIC

CHOICES = {
    "target": tuple(TARGETS),
    "oldest_runtime": RELEASES,
    "cpu": CPU_NAMES,
    "arithmetic": ("float32", "float16"),
    "mode": (*STATIC, "dynamic", "weight-only", "float16"),
    "weights": ("int8", "int4"),
    "granularity": ("per-channel", "per-tensor"),
    "input_type": ("float32", *STATIC),
    "output_type": ("float32", *STATIC),
    "prefer": ("speed", "integer"),
    "effort": tuple(EFFORTS),
    "task": tuple(TASKS),
}
