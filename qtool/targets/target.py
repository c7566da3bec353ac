"""A target: its kernels, with its defaults, rules, lowering passes and runtime."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Set
from dataclasses import replace
from typing import TYPE_CHECKING, TypedDict

from qtool.errors import UsageError
from qtool.model import Graph, Model, Operator, Tensor
from qtool.targets.capabilities import Capabilities
from qtool.targets.costs import Costs, Kernel
from qtool.targets.cpus import GENERIC, WITH_FLOAT16, resolve_cpu
from qtool.targets.equivalents import EQUIVALENTS
from qtool.targets.finding import Finding
from qtool.targets.litert_kernels import is_foreign_to_litert
from qtool.targets.litert_versions import RuntimesReport, runtimes_report
from qtool.targets.modes import STATIC
from qtool.targets.view import Rule
from qtool.targets.weight_schemes import WeightScheme
from qtool.text import either
from qtool.transforms.legalize.lowering import Lowering
from qtool.transforms.legalize.steps import RewritePattern
from qtool.transforms.statistics import Statistics

if TYPE_CHECKING:
    from qtool.runtime.runtimes import Runtime


class ArenaReport(TypedDict):
    bytes: int
    activation_bytes: int
    persistent_bytes: int
    method: str


class Target(Capabilities):
    runtime: Runtime | None = None  # if it can be installed here
    costs: Costs | None = None  # without them, nothing is planned for speed
    simulated = False  # LiteRT has no kernels for its quantization scheme, so results are measured in float

    format = "tflite"
    also_reads: tuple[str, ...] = ()  # other formats that it runs as they are
    imports: tuple[str, ...] = ()  # other formats that its own tools convert
    reads_offset_buffers = True  # weights that are stored after the flatbuffer
    reads_sparse_weights = False
    static_memory = False  # it runs at the stored shapes
    calls_any_signature = False  # even so
    spends_bytes_on_speed = True
    needs_ranges = False  # for `lower`, even where activations stay float

    mode_with_data = "int8"
    mode_without_data: str | None = None
    granularity = "per-channel"
    integer_io = False
    integer_only = False  # it has no float kernels to fall back on
    wider_types: tuple[str, ...] = ("int16", "float32")

    modes: tuple[str, ...]
    int4_modes: tuple[str, ...] = ()
    block_modes: tuple[str, ...] = ()

    # Its own rules, beside those that hold everywhere.
    operator_rules: tuple[Rule, ...] = ()  # for every operator that it has a kernel for
    integer_rules: tuple[Rule, ...] = ()  # for full-integer operators whose types and weights are in order

    def for_runtime(self, name: str | None, model: Model, insists: bool) -> Target:
        """The target as it plans for this float model, given --oldest-runtime or not.

        `insists` if the user demands integer kernels, by a flag or a rule.
        """
        if name:
            raise UsageError(f"--oldest-runtime names a release of LiteRT, not of {self.title}. Leave it out.")
        return self

    def for_cpu(self, cpu: str | None, arithmetic: str | None) -> Target:
        """The target as it plans for --cpu and --arithmetic, given or not. Float16 implies the CPU that has it."""
        if not (cpu or arithmetic):
            return self
        if self.costs is None:
            flag = "--cpu" if cpu else "--arithmetic"
            raise UsageError(f"{flag} describes LiteRT on a CPU, not {self.title}. Leave it out.")
        resolved = resolve_cpu(cpu or (WITH_FLOAT16 if arithmetic == "float16" else GENERIC))
        if arithmetic == "float16" and resolved not in (GENERIC, WITH_FLOAT16):
            raise UsageError(f"--cpu {resolved} has no float16 arithmetic. Leave out --arithmetic float16.")
        target = copy.copy(self)
        target.costs = replace(self.costs, cpu=resolved, arithmetic=arithmetic or "float32")
        return target

    def for_size(self) -> Target:
        """The target as it plans for --max-bytes, where accuracy has a better use for them."""
        target = copy.copy(self)
        target.spends_bytes_on_speed = False
        return target

    def runtimes_report(self, model: Model) -> RuntimesReport:
        """Which releases of its runtime compute the model."""
        return runtimes_report(None)

    def validate(
        self, mode: str, weights: str, block_size: int, granularity: str, input_type: str, output_type: str
    ) -> None:
        """Refuses flags whose result this target would not run, or would compute wrongly."""
        if mode not in self.modes:
            raise UsageError(f"{self.title} cannot run --mode {mode} correctly. Use --mode {either(self.modes)}.")
        if weights == "int4":
            self._require_mode("--weights int4", mode, self.int4_modes)
        if block_size:
            self._require_mode("--block-size", mode, self.block_modes)
            if weights != "int4":
                raise UsageError(
                    "Only int4 weights are computed correctly in blocks. Use --weights int4, or leave out --block-size."
                )
            if block_size < 0 or block_size % 2:
                raise UsageError(f"--block-size must be even, not {block_size}. Multiples of 32 run fastest.")
        if mode in STATIC:
            self._validate_port("--input-type", mode, input_type, mode)
            self._validate_port("--output-type", mode, mode, output_type)

    def finish(self, model: Model) -> list[str]:
        """Edits a quantized model for the last time, without changing what it computes. Returns notes for the user."""
        return []

    def _require_mode(self, flag: str, mode: str, modes: tuple[str, ...]) -> None:
        if mode not in modes:
            remedy = f"Use --mode {either(modes)}, or leave it out" if modes else "Leave it out"
            raise UsageError(f"{self.title} cannot run {flag} in --mode {mode}. {remedy}.")

    def _validate_port(self, flag: str, mode: str, source: str, result: str) -> None:
        if source and result and source != result and not self.can_convert(source, result):
            raise UsageError(f"{self.title} cannot convert {source} to {result} correctly. Use {flag} {mode}.")

    def lower(self, graph: Graph, mode: str, stats: Statistics, keep: Set[Tensor]) -> None:
        """Applies its own passes to a float graph, after those that every target gets. The tensors in `keep` stay."""
        self.lowering(mode, stats).apply(graph)

    def lowering(self, mode: str, stats: Statistics) -> Lowering:
        precision = mode if mode in STATIC else "float32"
        return Lowering(stats, precision, self.accelerates, EQUIVALENTS, lambda op: self.rewrite_patterns(op, mode))

    def rewrite_patterns(self, op: Operator, mode: str) -> list[RewritePattern]:
        """For float too, since any operator may yet be kept so."""
        return [
            q.rewrite_pattern
            for q in self.quirks
            if q.rewrite_pattern and (q.concerns(op, mode) or q.concerns(op, "float32"))
        ]

    def planned_kernel(self, op: Operator, precision: str, weights: WeightScheme | None) -> Kernel:
        """For pricing an operator of the float graph."""
        return Kernel(op, precision, weights)

    def needs_simulation(self, model: Model) -> bool:
        """Whether LiteRT cannot stand in for it on this quantized model."""
        return self.simulated or is_foreign_to_litert(model)

    def load(self, model: Model, path: str | None) -> Iterator[str]:
        """Where its runtime is LiteRT: loads the model in each way, and yields their titles. `path` may hold it."""
        yield from ()

    def model_findings(self, model: Model) -> Iterator[Finding]:
        """Its rules that concern more than one operator."""
        yield from ()

    def why_unpacked(self, op: Operator) -> str | None:
        """Why a layer is weight-only in the mode `dynamic`, if it is."""
        return self.refusal(op, "dynamic")

    def weight_findings(self, model: Model) -> Iterator[Finding]:
        """Its rules that must read the weights, which only `check` takes the time for."""
        yield from ()

    def arena(self, model: Model) -> ArenaReport | None:
        """An estimate of the memory that an application must set aside."""
        return None
