"""One class a target: its defaults, kernels, rules, lowering passes and runtime.

Importing this costs nothing, since the command line needs the names for its help.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from qtool.lazy import Registry

if TYPE_CHECKING:
    from qtool.targets.target import Target

TARGETS: Registry[Target] = Registry(
    "--target",
    {
        "litert": "qtool.targets.litert:LITERT",
        "tflite-micro": "qtool.targets.micro:TFLITE_MICRO",
        "ethos-u": "qtool.targets.ethos_u:ETHOS_U",
        "one": "qtool.targets.one:ONE",
        "onert": "qtool.targets.onert:ONERT",
        "onert-micro": "qtool.targets.onert_micro:ONERT_MICRO",
        "npu": "qtool.targets.npu:NPU",
        "gpu": "qtool.targets.gpu:GPU",
    },
)


def target_for(name: str | None, file_format: str) -> Target:
    """The one that is named, or else the format's own."""
    return TARGETS[name or ("one" if file_format == "circle" else "litert")]
