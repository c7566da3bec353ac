"""Exceptions for single tensors and operators: --keep-float, --set-range and a recipe's rules."""

from __future__ import annotations

import glob
import math
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from qtool.errors import UsageError
from qtool.model import Model, Operator, Tensor
from qtool.model.names import Place, place_of, places_named
from qtool.operators import Range

# Kernels multiply two scales in float32, and abort if that overflows. At the other end, 255 of the finest steps that
# qtool writes.
_NARROWEST, _WIDEST = 1e-9, 1e18


class Rule(NamedTuple):
    """It applies to what matches either pattern. Of two rules that set the same thing, the later wins."""

    source: str  # for messages
    tensor: str | None = None
    operator: str | None = None
    precision: str | None = None
    weights: str | None = None
    granularity: str | None = None
    range: Range | None = None
    found: bool = False  # by a search, so it names an operator of the transformed graph and changes no transform
    places: frozenset[Place] = frozenset()  # what `tensor` stands for, if it is a short name or an index


class Choice(NamedTuple):
    """What was decided for one operator ahead of the plan."""

    precision: str | None = None
    reason: str = ""
    weights: str | None = None
    granularity: str | None = None
    measured: bool = False  # a search chose the precision
    for_speed: bool = False  # only because speed is preferred
    block_size: int | None = None

    def updated(self, other: Choice) -> Choice:
        """With the other's precision, and with its weights, as far as it has them."""
        weights = other if other.weights else self
        return (other if other.precision else self)._replace(
            weights=weights.weights, block_size=weights.block_size, granularity=self.granularity
        )


class Matches(NamedTuple):
    choices: dict[Tensor, Choice]  # by the operator's anchor
    ranges: dict[Tensor, Range]
    keep: set[Tensor]  # transforms must leave these in the graph


def anchor(op: Operator) -> Tensor | None:
    """The tensor that stands for an operator, since transforms replace operators but keep their results."""
    return next(iter(op.outputs or op.operands), None)


def rules_from(
    model: Model,
    recipe_rules: Iterable[Mapping[str, Any]],
    keep_float: Sequence[str],
    set_range: Mapping[str, Sequence[float]],
) -> tuple[Rule, ...]:
    rules = [_recipe_rule(number, fields) for number, fields in enumerate(recipe_rules, 1)]
    rules += [Rule(f"--keep-float {glob}", glob, glob, "float32") for glob in keep_float]
    rules += [Rule(f"--set-range {glob}", glob, range=(lo, hi)) for glob, (lo, hi) in dict(set_range).items()]
    for rule in rules:
        if rule.range and not -math.inf < rule.range[0] < rule.range[1] < math.inf:
            raise UsageError(f"{rule.source}: a range needs two finite ends, the lower one first.")
        if rule.range and not _NARROWEST <= max(map(abs, rule.range)) <= _WIDEST:
            raise UsageError(f"{rule.source}: a range's larger end must lie between {_NARROWEST:g} and {_WIDEST:g}.")
    return tuple(rule if rule.found else _with_places(rule, model) for rule in rules)


def _with_places(rule: Rule, model: Model) -> Rule:
    is_for_types = any(_has_type(rule, op) for op in model.operators())
    return rule if is_for_types or not rule.tensor else rule._replace(places=places_named(model, rule.tensor))


def _recipe_rule(number: int, fields: Mapping[str, Any]) -> Rule:
    source = f"rule {number} ({fields.get('tensor') or fields.get('operator')})"
    rule = Rule(source, **fields)
    return rule._replace(range=(rule.range[0], rule.range[1])) if rule.range else rule


def match_rules(model: Model, rules: Sequence[Rule]) -> Matches:
    matches = Matches({}, {}, set())
    for rule in rules:
        ranged = _apply_range(rule, model, matches) if rule.range else False
        chosen = _apply_choice(rule, model, matches) if rule.precision or rule.weights or rule.granularity else False
        if not (ranged or chosen):
            what = "float activation" if rule.range else "tensor or operator type"
            raise UsageError(f"{rule.source} matches no {what} in {model.path}. `qtool inspect` lists them.")
    return matches


def exact_names(rules: Iterable[Rule], model: Model) -> dict[str, str]:
    """The model's names by the patterns of the rules that spell them out, as a saved recipe does."""
    patterns = {rule.tensor for rule in rules}
    names = {glob.escape(tensor.name): tensor.name for tensor in model.tensors()} if patterns else {}
    return {pattern: name for pattern, name in names.items() if pattern in patterns}


def picks(rule: Rule, op: Operator) -> bool:
    """By its type or its result."""
    return _has_type(rule, op) or any(_names(rule, tensor) for tensor in op.outputs)


def _matches(pattern: str | None, name: str) -> bool:
    """Converters put brackets in names, so a name always matches itself."""
    return pattern is not None and (pattern == name or fnmatchcase(name, pattern))


def _names(rule: Rule, tensor: Tensor) -> bool:
    return place_of(tensor) in rule.places or _matches(rule.tensor, tensor.name)


def _has_type(rule: Rule, op: Operator) -> bool:
    return _matches(rule.operator and rule.operator.upper(), op.label.upper())


def _apply_range(rule: Rule, model: Model, matches: Matches) -> bool:
    assert rule.range is not None
    named = [tensor for tensor in model.tensors() if _names(rule, tensor)]
    written = [tensor for op in model.operators() if _has_type(rule, op) for tensor in op.outputs]
    found = [tensor for tensor in named + written if tensor.dtype == "float32" and not tensor.is_constant]
    matches.ranges.update(dict.fromkeys(found, rule.range))
    matches.keep.update(found)
    return bool(found)


def _apply_choice(rule: Rule, model: Model, matches: Matches) -> bool:
    """A name picks the operator that writes the tensor or, for a constant or an input, those that read it."""
    changes = {name: value for name in ("precision", "weights", "granularity") if (value := getattr(rule, name))}
    changes |= {"reason": f"asked for by {rule.source}"} if rule.precision else {}
    found = False
    for graph in model.graphs:
        for op in graph.operators:
            given = [tensor for tensor in op.operands if tensor.is_constant or tensor in graph.inputs]
            by_result = any(_names(rule, tensor) for tensor in op.outputs)
            by_self = _has_type(rule, op) or any(_names(rule, tensor) for tensor in given)
            if (by_result or by_self) and (key := anchor(op)):
                matches.choices[key] = matches.choices.get(key, Choice())._replace(**changes)
                matches.keep.update(op.outputs + op.operands if by_self else op.outputs)
                found = True
    return found
