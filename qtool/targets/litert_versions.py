"""What each release of LiteRT lacks or gets wrong, and so the oldest that computes a model."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import NamedTuple, TypedDict

from qtool.formats.builtins import builtin_of
from qtool.formats.requirements import required_code
from qtool.model import Model, Operator
from qtool.operators import required_version
from qtool.targets.finding import Finding
from qtool.targets.litert_releases import ADDITIONS, LAST_CODE_OF_THE_FIRST, RELEASES, first_to_load, release_named
from qtool.targets.quirks import always, broadcasts_many_axes, has_many_axes, is_grouped
from qtool.targets.view import Operands
from qtool.targets.weight_schemes import WeightScheme, in_words
from qtool.transforms.editing import reduced_axes

DEFAULT_RELEASE = release_named("tflite-2.14")  # the last of the package tflite-runtime
_OLDEST_SUPPORTED = release_named("litert-2.3")  # by qtool itself


class Fault(NamedTuple):
    """An operator that fails or gives wrong values, even where its declared version lets it load."""

    fixed_in: str
    kinds: str  # between spaces, as are the next two
    precisions: str
    weights: str = ""  # `WeightScheme.code`s; any, if empty
    holds: Callable[[Operator], bool] = always
    kernels: str = "default"  # that have it, as `Program.session` names them; "default" is what applications run
    since: str | None = None  # where earlier releases were right

    def concerns(self, precision: str, weights: str) -> bool:
        return precision in self.precisions.split() and (not self.weights or weights in self.weights.split())


def _keeps_axes(op: Operator) -> bool:
    return len(op.outputs[0].shape) != 2


def _activates_short_blocks(op: Operator) -> bool:
    """XNNPACK leaves these to a kernel that gets a fused activation wrong."""
    params = op.operand(1).quantization
    return op.activation != "NONE" and params is not None and params.block_size % 32 != 0


def _has_grid_of_matrices(op: Operator) -> bool:
    return sum(side > 1 for side in op.operand(1).shape[:-2]) > 1


def _holds_spatial_filters(op: Operator) -> bool:
    """Of a DEQUANTIZE."""
    shape = op.operand(0).shape
    return len(shape) == 4 and shape[0] > 1 and shape[1:3] != (1, 1)


def _sums_long_rows(op: Operator) -> bool:
    """With AVX2, XNNPACK's 16-bit partial sums overflow where over 8,192 neighbours in memory have codes far from 0."""
    shape, axes = op.operand(0).as_sampled().shape, reduced_axes(op)
    last_kept = max((axis for axis in range(len(shape)) if axis not in axes), default=-1)
    return math.prod(shape[last_kept + 1 :]) > _LONGEST_SAFE_ROW


_LONGEST_SAFE_ROW = 8192
_INTEGERS = "int8 int16 uint8"
_ALL = f"float32 dynamic {_INTEGERS}"

LONG_SUMS = Fault("litert-2.5", "MEAN SUM", "int8", holds=_sums_long_rows, since="litert-1.1")
# Each was seen on the releases' wheels for x86-64. The precision of a DEQUANTIZE of weights is "weight-only".
FAULTS = (
    Fault("tflite-2.8", "CONV_2D", _ALL, holds=is_grouped),
    Fault("tflite-2.8", "ADD MUL SUB SQUARED_DIFFERENCE", _ALL, holds=broadcasts_many_axes),
    Fault("tflite-2.8", "WHERE", "float32", holds=lambda op: op.operand(0).dtype != "bool"),
    Fault("tflite-2.8", "FULLY_CONNECTED", "int16", "8t", _keeps_axes),
    Fault("tflite-2.9", "GELU", "uint8"),
    Fault("tflite-2.9", "BIDIRECTIONAL_SEQUENCE_LSTM", "dynamic"),
    Fault("tflite-2.10", "FULLY_CONNECTED", "int8 int16", "8c"),
    Fault("tflite-2.10", "BATCH_MATMUL", _ALL, holds=has_many_axes),
    Fault("tflite-2.12", "UNIDIRECTIONAL_SEQUENCE_LSTM", "int8"),
    Fault("tflite-2.12", "TRANSPOSE", _ALL, holds=lambda op: len(op.operand(0).shape) > 5),
    Fault("tflite-2.12", "TRANSPOSE_CONV", "float32 int16", holds=lambda op: op.activation != "NONE"),
    Fault("tflite-2.12", "CONV_2D", "int8", "4c 4t"),
    Fault("tflite-2.13", "DEPTHWISE_CONV_2D FULLY_CONNECTED", "int8", "4c 4t"),
    Fault("tflite-2.13", "ADD SQUARED_DIFFERENCE", _INTEGERS, holds=broadcasts_many_axes),
    Fault("litert-1.0", "MUL", _INTEGERS, holds=broadcasts_many_axes),
    Fault("litert-1.0", "FULLY_CONNECTED EMBEDDING_LOOKUP", "dynamic", "8c 4c"),
    Fault("litert-1.0", "EMBEDDING_LOOKUP", "dynamic", "4t"),
    Fault("litert-1.0", "FULLY_CONNECTED", "int16", "4c 4t"),
    Fault("litert-1.0", "DEQUANTIZE", "weight-only", "4c 4t"),
    Fault("litert-1.0", "TRANSPOSE_CONV", "dynamic"),
    Fault("litert-1.1", "TRANSPOSE_CONV", "dynamic", "8t"),
    Fault("litert-1.1", "CONV_2D", "dynamic int16", "4c 4t"),
    Fault("litert-1.1", "FULLY_CONNECTED", "int8", "4c"),
    Fault("litert-1.1", "FULLY_CONNECTED", "int16", "8c 4c", _keeps_axes),
    Fault("litert-1.3", "BATCH_MATMUL", "dynamic", "8c"),
    Fault("litert-1.3", "GELU NEG SUM", "int16"),
    Fault("litert-1.4", "DEQUANTIZE", "weight-only", "float16t", _holds_spatial_filters, since="litert-1.1"),
    Fault("litert-2.0", "DIV PRELU", "int16"),
    Fault("litert-2.0", "EMBEDDING_LOOKUP", "dynamic", "4b"),  # right on 1.4, but no file tells that from 1.3
    Fault("litert-2.0", "BATCH_MATMUL", "dynamic", holds=_has_grid_of_matrices),  # the same; wrong on 2.14
    Fault("litert-2.1", "FULLY_CONNECTED", "dynamic", "4b"),  # right from 1.3 on with AVX2, but not with AVX-512
    Fault("litert-2.2", "FULLY_CONNECTED", "dynamic", "4t"),
    Fault("litert-2.2", "BATCH_MATMUL", "int16", "8t"),
    Fault("litert-2.2", "BATCH_MATMUL", "int8", holds=lambda op: not op.operand(1).is_constant, since="litert-2.0"),
    Fault("litert-2.2", "DIV", "int8"),
    Fault("litert-2.2", "DYNAMIC_UPDATE_SLICE FILL", "uint8"),
    Fault("litert-2.2", "GREATER LESS_EQUAL TILE", "int16"),
    Fault("litert-2.2", "GREATER", _ALL, holds=broadcasts_many_axes),
    Fault("litert-2.2", "SOFTMAX", "int16", holds=has_many_axes),
    Fault("litert-2.4", "FULLY_CONNECTED", "int16", "16c"),
    Fault("litert-2.4", "FULLY_CONNECTED", "dynamic", "4b", _activates_short_blocks),
    Fault("litert-2.4", "FULLY_CONNECTED", "dynamic", "4c 4t 4b", kernels="builtin"),
    Fault("litert-2.4", "DEPTHWISE_CONV_2D", "int8", "4c", kernels="reference"),
    LONG_SUMS,
)

_BY_KIND = {
    kind: [fault for fault in FAULTS if kind in fault.kinds.split() and fault.kernels == "default"]
    for kind in {kind for fault in FAULTS for kind in fault.kinds.split()}
}


def first_without_faults(op: Operator, precision: str, weights: str = "") -> int:
    """Of an operator, float or finished, were it at this precision and its weights of this form."""
    faults = _possible_faults(op.kind, precision, weights)
    return max((release_named(f.fixed_in) for f in faults if not f.since and f.holds(op)), default=0)


@cache
def _possible_faults(kind: str, precision: str, weights: str) -> list[Fault]:
    return [fault for fault in _BY_KIND.get(kind, ()) if fault.concerns(precision, weights)]


def has_int4(precision: str, in_blocks: bool, release: int) -> bool:
    """Whether the release computes any layer with such weights, a scale for each channel or each block."""
    kinds = ["DEQUANTIZE"] if precision == "weight-only" else ["FULLY_CONNECTED", *["CONV_2D"] * (not in_blocks)]
    code = "4b" if in_blocks else "4c"

    def is_lacking(fault: Fault) -> bool:
        is_general = fault.holds is always and precision in fault.precisions.split()
        return is_general and code in fault.weights.split() and release < release_named(fault.fixed_in)

    return not all(any(map(is_lacking, _BY_KIND[kind])) for kind in kinds)


def first_to_compute(op: Operator) -> int:
    loads = first_to_load(op.kind, required_version(op))
    return max(loads, first_without_faults(op, *_form(op))) if op.kind in _BY_KIND else loads


def first_to_accept(model: Model) -> int:
    """Earlier ones refuse the file as they open it."""
    codes = {(op.kind, op.version) for op in model.operators()} | set(filter(None, [required_code(model)]))
    return max((first_to_load(*code) for code in codes), default=0)


def oldest_release(model: Model) -> int | None:
    """None if no release is known to run it. Custom operators are the application's own affair."""
    kinds = {op.kind for op in model.operators()} - ADDITIONS.keys()
    if model.format != "tflite" or not all(0 <= builtin_of(kind).code <= LAST_CODE_OF_THE_FIRST for kind in kinds):
        return None
    return max([first_to_accept(model), *map(first_to_compute, model.operators())])


class RuntimesReport(TypedDict):
    oldest_runtime: str | None
    faulty_runtimes: list[str]


def runtimes_report(model: Model | None) -> RuntimesReport:
    """The keys that reports share. A later release can have a fault that the oldest did not."""
    if model is None or model.is_bundled or (oldest := oldest_release(model)) is None:
        return {"oldest_runtime": None, "faulty_runtimes": []}
    spans = {(fault.since, fault.fixed_in) for op in model.operators() for fault in faults_of(op) if fault.since}
    faulty = {release for since, fixed_in in spans for release in range(release_named(since), release_named(fixed_in))}
    while oldest in faulty:
        oldest += 1
    later = [RELEASES[release] for release in sorted(faulty) if release > oldest]
    return {"oldest_runtime": RELEASES[oldest], "faulty_runtimes": later}


def joint_runtimes(reports: Collection[RuntimesReport]) -> RuntimesReport:
    """For models that must all run on one release."""
    oldest = [report["oldest_runtime"] for report in reports]
    if None in oldest:
        return runtimes_report(None)
    faulty = {name for report in reports for name in report["faulty_runtimes"]}
    releases = RELEASES[max(map(release_named, filter(None, oldest))) :]
    first = next((name for name in releases if name not in faulty), None)
    return {"oldest_runtime": first, "faulty_runtimes": [name for name in releases if name in faulty]}


def findings(model: Model) -> Iterator[Finding]:
    """For the releases that qtool supports. Only warnings, since the file does not tell which will run it."""
    for op in model.operators():
        for fault in faults_of(op):
            if release_named(fault.fixed_in) > _OLDEST_SUPPORTED:
                version = fault.fixed_in.replace("litert-", "LiteRT ")
                form = f"with weights in {in_words(weights_code(op))}" if fault.weights else "of this shape"
                message = f"Before {version}, a {op.kind} {form} runs, but is computed wrongly."
                name = op.operand(1).name if fault.weights else op.name
                remedy = (
                    f"Run it on {version} or later, or quantize the float model with `qtool quantize --target litert`."
                )
                yield Finding("warning", name, "runtime-version", message, remedy, "run")


def faults_of(op: Operator) -> list[Fault]:
    return [fault for fault in _possible_faults(op.kind, *_form(op)) if fault.holds(op)]


def weights_code(op: Operator) -> str:
    """The `WeightScheme.code` of a finished operator's weights; empty if it has none."""
    weights = op.input(0 if op.kind == "DEQUANTIZE" else 1)
    return WeightScheme.of(weights).code if weights and weights.is_constant else ""


def _form(op: Operator) -> tuple[str, str]:
    return "weight-only" if op.kind == "DEQUANTIZE" else Operands(op).precision, weights_code(op)
