"""LiteRT, with and without XNNPACK."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Set
from pathlib import Path
from typing import ClassVar

from qtool import formats
from qtool.errors import UsageError
from qtool.formats.files import scratch_folder
from qtool.model import Graph, Model, Operator, Tensor
from qtool.operators import RECORDS
from qtool.runtime import runtimes
from qtool.runtime.litert import Session
from qtool.targets import gpu_hazards, litert_rules, litert_versions
from qtool.targets.capabilities import Bounds
from qtool.targets.costs import Kernel
from qtool.targets.fast_spellings import int4_pointwise_as_dense, use_fast_spellings
from qtool.targets.finding import Finding
from qtool.targets.litert_kernels import KERNELS
from qtool.targets.oldest_runtime import OldestRuntime
from qtool.targets.quirks import is_grouped
from qtool.targets.tflite_kernels import TFLiteKernels
from qtool.targets.weight_schemes import FormTable, WeightScheme
from qtool.targets.xnnpack import XNNPACK
from qtool.transforms.legalize.gather_as_lookup import gather_as_lookup
from qtool.transforms.legalize.large_filters import parts_of
from qtool.transforms.legalize.spellings import matmuls_as_dense, repeat_slopes
from qtool.transforms.statistics import Statistics

_FEWEST_UNITS_IN_BLOCKS, _SHORTEST_ROW_IN_BLOCKS = 4, 32  # of a FULLY_CONNECTED, without XNNPACK


class LiteRT(TFLiteKernels):
    name = "litert"
    title = "LiteRT"
    runtime = runtimes.LITERT
    costs = XNNPACK
    oldest = OldestRuntime()
    reads_sparse_weights = True
    mode_without_data = "dynamic"
    wider_types: tuple[str, ...] = ("float32",)  # XNNPACK takes no int16, so float is the faster of the two
    modes = ("int8", "int16", "uint8", "dynamic", "weight-only", "float16")
    int4_modes = ("int8", "int16", "dynamic", "weight-only")
    block_modes = ("dynamic",)
    weight_schemes: ClassVar[FormTable] = {
        "int8": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c 8t 4c 4t",
            "FULLY_CONNECTED": "8c 8t 4c 4t 2c 2t",
            "TRANSPOSE_CONV": "8c 8t",
            "*": "8t",
        },
        "int16": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c 8t",
            "FULLY_CONNECTED": "8c 8t 4c 4t 2c 2t 16c 16t",
            "TRANSPOSE_CONV": "8c 8t",
            "BATCH_MATMUL": "8t 16t",
            "*": "16t",
        },
        "uint8": {"*": "u8t"},
        "dynamic": {
            "CONV_2D": "8c 8t 4c 4t",
            "DEPTHWISE_CONV_2D": "8c",
            "FULLY_CONNECTED": "8c 8t u8t 4c 4t 4b 2c 2t",
            "TRANSPOSE_CONV": "8c 8t",
            "BATCH_MATMUL": "8c 8t",
            "EMBEDDING_LOOKUP": "8c 8t u8t 4c 4t 4b 2c 2t 2b",
            "*": "8t u8t",
        },
        "weight-only": {"*": "8c 8t u8c u8t 4c 4t 2c 2t 16t float16t"},
    }
    conversions: ClassVar = {
        "float32": ("int8", "uint8", "int16"),
        "float16": ("float32",),
        "int8": ("float32", "int8", "uint8", "int16"),
        "uint8": ("float32", "int8", "uint8", "int16"),
        "int16": ("float32", "int8", "int16", "int32"),
        "int32": ("int8", "int16"),
    }

    kernels = KERNELS
    miscomputed: ClassVar = {"EMBEDDING_LOOKUP": ("int16",), "NEG": ("int8",), "WHERE": ("int8", "uint8")}
    float_only = TFLiteKernels.float_only | {"CUMSUM", "ZEROS_LIKE"}
    operator_rules = (litert_rules.version, litert_rules.scatter)
    integer_rules = (
        *TFLiteKernels.integer_rules,
        litert_rules.xnnpack_sums,
        litert_rules.xnnpack_output_stage,
        litert_rules.xnnpack_int4_bias,
    )

    def for_runtime(self, name: str | None, model: Model, insists: bool) -> LiteRT:
        target = copy.copy(self)
        target.oldest = OldestRuntime.of(name, model, insists)
        return target

    def runtimes_report(self, model: Model) -> litert_versions.RuntimesReport:
        return litert_versions.runtimes_report(model)

    def refusal(self, op: Operator, precision: str, bounds: Bounds | None = None) -> str | None:
        return super().refusal(op, precision, bounds) or self.oldest.refusal(op, precision)

    def weight_scheme(
        self, op: Operator, precision: str, weights: str, granularity: str, block_size: int
    ) -> WeightScheme | None:
        """Where the oldest runtime lacks it, more bits rather than fewer scales."""
        for dtype, size in ((weights, block_size), ("int8", 0), ("int16", 0)):
            form = super().weight_scheme(op, precision, dtype, granularity, size)
            if not (form and self.oldest.lacks(op, precision, form)):
                return form
        return None

    def precisions(self, op: Operator) -> tuple[str, ...]:
        """LiteRT defines the format, so it runs any other kind in float. Each result is loaded on it to make sure."""
        return super().precisions(op) if op.kind in RECORDS else ("float32",)

    def validate(
        self, mode: str, weights: str, block_size: int, granularity: str, input_type: str, output_type: str
    ) -> None:
        super().validate(mode, weights, block_size, granularity, input_type, output_type)
        if weights == "int4":
            self.oldest.require_int4(mode, block_size)
        if mode == "uint8" and granularity == "per-channel":
            raise UsageError("LiteRT runs uint8 weights only per tensor. Use --mode int8 or --granularity per-tensor.")

    def accepted_forms(self, op: Operator, precision: str) -> list[str]:
        forms = super().accepted_forms(op, precision)
        if op.kind == "EMBEDDING_LOOKUP" and precision == "dynamic" and math.prod(op.operand(1).shape[-1:]) % 2:
            return [code for code in forms if "8" in code]  # the kernel takes each row to start on a whole byte
        if op.kind == "CONV_2D" and precision == "dynamic" and is_grouped(op):
            return [code for code in forms if not code.endswith("t")]  # the kernel wants a scale for each channel
        if op.kind == "FULLY_CONNECTED" and len(shape := op.operand(1).shape) == 2:
            takes_blocks = shape[0] >= _FEWEST_UNITS_IN_BLOCKS and shape[1] >= _SHORTEST_ROW_IN_BLOCKS
            return [code for code in forms if takes_blocks or not code.endswith("b")]
        return forms

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return (op.kind == "TANH" and dtype != "int16") or super().tolerates(op, dtype)

    def lower(self, graph: Graph, mode: str, stats: Statistics, keep: Set[Tensor]) -> None:
        repeat_slopes(graph)
        if mode in ("dynamic", "weight-only"):
            gather_as_lookup(graph, keep)
            matmuls_as_dense(graph, stats, keep)

    def finish(self, model: Model) -> list[str]:
        for graph in model.graphs:
            int4_pointwise_as_dense(graph)
            if self.spends_bytes_on_speed:
                use_fast_spellings(graph)
        gpu_hazards.avoid_hazards(model)
        if not model.is_bundled:
            self.oldest.finish(model)
        return []

    def planned_kernel(self, op: Operator, precision: str, weights: WeightScheme | None) -> Kernel:
        is_split = precision == "weight-only" and self.spends_bytes_on_speed and bool(parts_of(op))
        is_rescaled = precision == "dynamic" and weights is not None and self.oldest.rescales(op, weights)
        return Kernel(op, precision, weights, is_split, is_rescaled)

    def model_findings(self, model: Model) -> Iterator[Finding]:
        yield from gpu_hazards.findings(model, "warning", self.name)
        yield from gpu_hazards.int16_findings(model)

    def needs_simulation(self, model: Model) -> bool:
        return False

    def load(self, model: Model, path: str | None) -> Iterator[str]:
        """Not through `Program`, which would first replace the operators that LiteRT lacks."""
        with scratch_folder() as scratch:
            file = Path(path) if path else Path(scratch, "model.tflite")
            if not path:
                formats.save(model, file)
            for kernels, name in (("builtin", "LiteRT"), ("default", "LiteRT with XNNPACK")):
                Session(file, model.graphs[0], kernels, False, model.path)
                yield name

    def weight_findings(self, model: Model) -> Iterator[Finding]:
        yield from litert_rules.overwritten_tensors(model)
        yield from litert_rules.lowest_weight_codes(model)
        yield from litert_versions.findings(model)
        yield from litert_rules.slow_kernels(model)


LITERT = LiteRT()
