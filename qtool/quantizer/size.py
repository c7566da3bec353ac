"""--max-bytes: narrows the weights that lose the least for each byte that they save."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from qtool import formats
from qtool.errors import GateError
from qtool.evaluation.evaluator import Evaluator
from qtool.model import Buffer, Model, Operator
from qtool.progress import Progress
from qtool.quantizer.options.rules import Choice
from qtool.quantizer.plan.planner import Planner
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.rewrite import rewrite

Result = TypeVar("Result")

_BLOCK_SIZE = 32  # the smallest that XNNPACK takes, and so the most accurate
_MOST_GROUPS = 24  # each is measured with a run of its own, so beyond this neighbours are taken together
_NO_HARM = 1e-12


class _Step(NamedTuple):
    """One group of layers goes to its next smaller form."""

    ops: Sequence[Operator]
    block_size: int
    saved: float  # bytes
    harm: float  # added noise, relative to the signal


def within_size(
    prepared: Prepared,
    planner: Planner,
    evaluator: Evaluator | None,
    quantize: Callable[[Prepared], tuple[Model, Result]],
    progress: Progress,
) -> tuple[Model, Result]:
    """Calls `quantize` on variants with narrower weights until its model is small enough."""
    limit = prepared.settings.max_bytes
    assert limit is not None
    excess: float = size_of(_plain(prepared, planner)) - limit
    steps: list[_Step] | None = None
    taken: list[_Step] = []
    while True:
        if excess > 0:
            steps = list(_steps(prepared, planner, evaluator, progress)) if steps is None else steps
            taken = _cheapest(steps, sum(step.saved for step in taken) + excess)
        # Techniques add biases and operators, so only the finished model tells its size.
        variant = _narrowed(prepared, taken)
        is_smallest = steps is not None and len(taken) == len(steps)
        size = size_of(_plain(variant, planner)) if is_smallest else 0
        if size <= limit and (size := size_of((result := quantize(variant))[0])) <= limit:
            return result
        if is_smallest:
            raise GateError(
                f"--max-bytes {limit} is out of reach: the smallest {prepared.settings.mode} form of "
                f"{prepared.model.path} for {prepared.settings.target.title} has {size:,} bytes. Allow that many."
            )
        excess = size - limit


def size_of(model: Model) -> int:
    with open(os.devnull, "wb") as nowhere:
        return formats.write(model, nowhere, model.format)


def _plain(prepared: Prepared, planner: Planner) -> Model:
    model = rewrite(prepared.model, planner.plan(prepared), prepared.settings.target, prepared.settings.format).model
    prepared.settings.target.finish(model)  # which changes its size
    return model


def _narrowed(prepared: Prepared, steps: Sequence[_Step]) -> Prepared:
    """Of two steps for one layer, the one without blocks is the smaller."""
    choices = dict(prepared.choices)
    for step in sorted(steps, key=lambda step: -step.block_size):
        for op in step.ops:
            choices[op.outputs[0]] = choices.get(op.outputs[0], Choice())._replace(
                weights="int4", block_size=step.block_size
            )
    return replace(prepared, choices=choices)


def _steps(prepared: Prepared, planner: Planner, evaluator: Evaluator | None, progress: Progress) -> Iterator[_Step]:
    """Without samples, every layer is taken to do the same harm, and half of it in blocks."""

    def noise(steps: Sequence[_Step]) -> float:
        assert evaluator is not None
        return float(10 ** (-evaluator.score(_plain(_narrowed(prepared, steps), planner)).objective / 10))

    groups = _groups(prepared, planner)
    floor = noise([]) if evaluator and groups else 0.0
    for done, (ops, values, in_blocks) in enumerate(groups):
        progress("Weighing layers", done, len(groups))
        whole = _Step(ops, 0, values / 2, 0.0)
        harm = max(noise([whole]) - floor, _NO_HARM) if evaluator else 1.0
        if in_blocks:
            blocks = _Step(ops, _BLOCK_SIZE, values / 2 - 2 * in_blocks / _BLOCK_SIZE, 0.0)
            blocks = blocks._replace(harm=min(max(noise([blocks]) - floor, _NO_HARM), harm) if evaluator else harm / 2)
            # Dropping the blocks is only possible after them, so it must not look like the better bargain.
            rest = whole.saved - blocks.saved
            yield blocks
            yield whole._replace(saved=rest, harm=max(harm - blocks.harm, 1.01 * blocks.harm * rest / blocks.saved))
        else:
            yield whole._replace(harm=harm)


def _groups(prepared: Prepared, planner: Planner) -> list[tuple[list[Operator], int, int]]:
    """The users of each int8 buffer that the target can read as int4, its values, and those that can be in blocks."""
    plan, target = planner.plan(prepared), prepared.settings.target
    users: defaultdict[Buffer | None, list[tuple[Operator, int]]] = defaultdict(list)
    for op, position in plan.weight_forms:
        users[op.operand(position).data].append((op, position))
    groups = []
    for slots in users.values():
        ops, size = [op for op, _ in slots], slots[0][0].operand(slots[0][1]).size
        granularity = prepared.settings.granularity
        forms = [target.weight_form(op, plan.precision_of(op), "int4", granularity, _BLOCK_SIZE) for op in ops]
        is_free = all(
            plan.weight_forms[slot].dtype != "int4" and not prepared.choice_for(slot[0]).weights for slot in slots
        )
        if is_free and all(form and form.dtype == "int4" for form in forms):
            groups.append((ops, size, size if all(form and form.block_size for form in forms) else 0))
    while len(groups) > _MOST_GROUPS:
        at = min(range(len(groups) - 1), key=lambda first: groups[first][1] + groups[first + 1][1])
        first, second = groups[at : at + 2]
        groups[at : at + 2] = [(first[0] + second[0], first[1] + second[1], first[2] + second[2])]
    return groups


def _cheapest(steps: list[_Step], needed: float) -> list[_Step]:
    """Steps that save so many bytes with little harm, or all of them."""
    taken: list[_Step] = []
    for step in sorted(steps, key=lambda step: step.harm / step.saved):
        if sum(each.saved for each in taken) < needed:
            taken.append(step)
    # The last one may have saved so much that earlier ones are no longer needed.
    for step in sorted(taken, key=lambda step: -step.harm):
        rest = [each for each in taken if each is not step]
        is_built_upon = step.block_size and any(each.ops is step.ops for each in rest)
        if sum(each.saved for each in rest) >= needed and not is_built_upon:
            taken = rest
    return taken
