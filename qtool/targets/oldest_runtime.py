"""Holds a result for LiteRT to what the application's oldest runtime computes, and makes older ones refuse it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from qtool.errors import GateError, UsageError
from qtool.formats.requirements import Code, declare_requirements
from qtool.model import Model, Operator
from qtool.operators import record_of
from qtool.targets.litert_releases import ADDITIONS, NEWEST, RELEASES, first_to_load, release_named
from qtool.targets.litert_versions import (
    DEFAULT_RELEASE,
    LONG_SUMS,
    faults_of,
    first_to_accept,
    first_to_compute,
    first_without_faults,
    has_int4,
    oldest_release,
    weights_code,
)
from qtool.targets.view import Operands
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms.editing import with_versions
from qtool.transforms.legalize import channel_scales, fewer_axes
from qtool.transforms.legalize.guard_shared_buffers import guard_shared_buffers

# By precision: the kinds that any release computes with int8 weights, in one spelling or another.
_LEGALIZED = {
    "dynamic": ("FULLY_CONNECTED", "BATCH_MATMUL", "EMBEDDING_LOOKUP"),
    "int8": ("FULLY_CONNECTED",),
    "int16": ("FULLY_CONNECTED",),
}
# Earlier ones give the whole input of a dynamic 1x1 CONV_2D one scale, which costs a face detector 4 dB.
_ROUNDS_EACH_PIXEL = release_named("litert-1.2")


class OldestRuntime(NamedTuple):
    release: int = NEWEST
    is_given: bool = False  # the default gives way to int4 weights, and to what the result cannot do without
    limits_kernels: bool = True

    @classmethod
    def of(cls, name: str | None, model: Model, insists: bool) -> OldestRuntime:
        if model.is_bundled:
            if name:
                raise UsageError(
                    f"{model.path} needs the current LiteRT-LM, as any bundle does. Leave out --oldest-runtime."
                )
            return cls()
        if name:
            return cls(release_named(name), is_given=True)
        return cls(max(DEFAULT_RELEASE, oldest_release(model) or 0), limits_kernels=not insists)

    def require_int4(self, mode: str, block_size: int) -> None:
        if self.is_given and not has_int4(mode, bool(block_size), self.release):
            flag = "--block-size" if block_size else "--weights int4"
            first = next(name for release, name in enumerate(RELEASES) if has_int4(mode, bool(block_size), release))
            raise UsageError(
                f"{RELEASES[self.release]} cannot run {flag} in --mode {mode}. "
                f"Leave it out, or use --oldest-runtime {first}."
            )

    def refusal(self, op: Operator, precision: str) -> str | None:
        """Why an operator of the float graph cannot have this precision, though the newest release has it."""
        versions = dict(zip(("int8", "int16"), record_of(op).versions, strict=True))
        needed = max(first_to_load(op.kind, versions.get(precision, 1)), first_without_faults(op, precision))
        if not self.limits_kernels or needed <= self.release or needed <= first_to_compute(op):
            return None
        words = "dynamic range" if precision == "dynamic" else precision
        return f"{RELEASES[self.release]} cannot run this {op.kind} in {words}; --oldest-runtime {RELEASES[needed]} can"

    def lacks(self, op: Operator, precision: str, form: WeightScheme) -> bool:
        if (
            not self.limits_kernels
            or (form.dtype == "int4" and not self.is_given)
            or _is_legalized(op, precision, form.code)
        ):
            return False
        reader = Operator("DEQUANTIZE", [], []) if precision == "weight-only" else op
        needed = first_without_faults(reader, precision, form.code)
        return needed > self.release and needed > first_to_compute(op)

    def rescales(self, op: Operator, form: WeightScheme) -> bool:
        """Whether a layer in dynamic range will be a FULLY_CONNECTED of one scale, and a MUL."""
        if not self.limits_kernels or form.code != "8c":
            return False
        dense = _rounding_each_pixel(op, self.release)
        return dense.kind == "FULLY_CONNECTED" and first_without_faults(dense, "dynamic", form.code) > self.release

    def finish(self, model: Model) -> None:
        """Legalizes no more than it must: if one operator needs a later release, so may the others."""
        spellings = {op: self._spelling(op, self.release) for op in model.operators()}
        latest = max((step for steps in spellings.values() for step in steps), key=first_to_compute, default=None)
        release = max(self.release, first_to_compute(latest) if latest else 0)
        if latest and self.is_given and release > self.release:
            raise GateError(
                f"{RELEASES[self.release]} cannot run the {latest.kind} {latest.name} of {model.path}, so nothing was "
                f"written. Use --oldest-runtime {RELEASES[release]}, or end the model before it with --cut-at."
            )
        if release > self.release:
            spellings = {op: self._spelling(op, release) for op in model.operators()}
        for graph in model.graphs:
            operators = [step for op in graph.operators for step in spellings[op]]
            if operators != graph.operators:
                graph.operators = operators
                guard_shared_buffers(graph)
                graph.tidy()
        _declare(model, release)

    def _spelling(self, op: Operator, release: int) -> list[Operator]:
        """A user who insists on integers gets no float operators for an old release's sake."""
        is_left = not self.limits_kernels and weights_code(op) and Operands(op).precision == "dynamic"
        return [op] if is_left else _spelling(op, release)


def _is_legalized(op: Operator, precision: str, weights: str) -> bool:
    return weights in ("8c", "8t") and op.kind in _LEGALIZED.get(precision, ())


def _rounding_each_pixel(op: Operator, release: int) -> Operator:
    """In dynamic range: a 1x1 CONV_2D as a FULLY_CONNECTED, where the release would give all its pixels one scale."""
    is_coarse = op.kind == "CONV_2D" and release < _ROUNDS_EACH_PIXEL and op.operand(0).declared_shape[1:3] != (1, 1)
    return (is_coarse and channel_scales.pointwise_as_dense(op)) or op


def _spelling(op: Operator, release: int) -> list[Operator]:
    """The operator itself, unless the release computes only another spelling of it."""
    if op.kind == "CONV_2D" and weights_code(op) in ("8c", "8t") and Operands(op).precision == "dynamic":
        op = _rounding_each_pixel(op, release)
    if op.kind in ("MEAN", "SUM") and LONG_SUMS in faults_of(op) and release < release_named(LONG_SUMS.fixed_in):
        return with_versions(fewer_axes.reduction_of_columns(op))
    if first_to_compute(op) > release:
        for steps in map(with_versions, filter(None, _other_spellings(op))):
            if max(map(first_to_compute, steps)) <= release:
                return steps
    return [op]


def _other_spellings(op: Operator) -> Iterator[list[Operator] | None]:
    precision = Operands(op).precision
    if not _is_legalized(op, precision, weights_code(op)):
        return
    if precision == "dynamic":
        yield channel_scales.scaled_afterwards(op)
    else:
        yield channel_scales.on_rows(op)
        yield channel_scales.as_convolution(op)


def _declare(model: Model, allowed: int) -> None:
    declare_requirements(model, None, None)
    if (oldest := oldest_release(model)) is None:
        return
    code = _code_new_in(range(oldest, allowed + 1), model) if first_to_accept(model) < oldest else None
    product, number = RELEASES[first_to_load(*code) if code else oldest].split("-")
    # The entry counts in TensorFlow's versions, and LiteRT's releases have none.
    declare_requirements(model, f"{number}.0" if product == "tflite" else None, code)


def _code_new_in(releases: range, model: Model) -> Code | None:
    """The earliest, but of a kind that the model has if possible: tools that list a file's operators see no other."""
    kinds = {op.kind for op in model.operators()}
    choices = [
        (kind not in kinds, release, (kind, version))
        for kind, added in ADDITIONS.items()
        for version, release in added.items()
        if release in releases
    ]
    return min(choices)[2] if choices else None
