"""Flags to suggest for a quantized model: only those that `quantize` accepts for its form and its target."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from qtool.errors import UsageError
from qtool.model import Model, Tensor
from qtool.model.names import ShortNames
from qtool.runtime.runtimes import Runtime
from qtool.targets import TARGETS, target_for
from qtool.targets.capabilities import STATIC
from qtool.targets.rules import findings
from qtool.targets.target import Target


def possible_targets(model: Model, runtime: Runtime) -> list[Target]:
    """A file does not name its target, but the runtime that the user chose does. The likeliest comes first.

    Circle's targets differ in what they accept, so each one that would run the model is kept in mind.
    """
    if not runtime.is_litert and (chosen := [target for target in TARGETS.values() if target.runtime is runtime]):
        return chosen[:1]
    own = target_for(None, model.format)
    others = [t for t in TARGETS.values() if t is not own and t.format == model.format == "circle"]
    return [own, *(t for t in others if all(finding.severity != "error" for finding in findings(model, t)))]


class Advice:
    def __init__(self, names: ShortNames, quantized: Model, targets: Sequence[Target]) -> None:
        self._targets, self._names = targets, names
        types = Counter(t.dtype for t in quantized.tensors() if t.quantization and t.dtype in STATIC and not t.data)
        self._mode = types.most_common(1)[0][0] if types else "dynamic"
        graph = quantized.graphs[0]
        self._ports = [
            next((t.dtype for t in ports if t.quantization), "float32") for ports in (graph.inputs, graph.outputs)
        ]
        self._weights = "int4" if any(tensor.dtype == "int4" for tensor in quantized.tensors()) else "int8"

    def keep_float(self, tensors: Iterable[Tensor]) -> list[str]:
        return [word for tensor in dict.fromkeys(tensors) for word in ("--keep-float", self._typed(tensor))]

    def set_range(self, tensor: Tensor, low: float, high: float) -> list[str]:
        return ["--set-range", f"{self._typed(tensor)}={low:.4g}:{high:.4g}"]

    def _typed(self, tensor: Tensor) -> str:
        return "".join(character if character.isprintable() else "?" for character in self._names.of(tensor))

    def wider_activations(self) -> list[str]:
        """None where the target itself would rather widen to float, as one does whose int16 kernels are slow."""
        suits = self._mode != "int16" and self._targets[0].wider_types[:1] == ("int16",) and self._accepts("int16")
        return ["--mode", "int16"] if suits else []

    def wider_weights(self) -> list[str]:
        return ["--weights", "int8"] if self._weights == "int4" else []

    def per_channel(self) -> list[str]:
        flags = ["--granularity", "per-channel"]
        if self._accepts(self._mode, "per-channel"):
            return flags
        return ["--mode", "int8", *flags] if self._mode == "uint8" and self._accepts("int8", "per-channel") else []

    def _accepts(self, mode: str, granularity: str = "per-tensor") -> bool:
        try:
            for target in self._targets:
                # Where integer ports are the default, they follow the mode.
                ports = [mode if target.integer_io and port == self._mode else port for port in self._ports]
                target.validate(mode, self._weights, 0, granularity, *ports)
        except UsageError:
            return False
        return True
