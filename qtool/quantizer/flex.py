"""LiteRT cannot run TensorFlow's own operators, so a figure from the part ahead of them says nothing of the output."""

from __future__ import annotations

from qtool.errors import GateError
from qtool.model import Model
from qtool.quantizer.options.settings import Settings
from qtool.quantizer.verify import Proof


def require_measurable_goals(model: Model, settings: Settings) -> None:
    if settings.goals and (name := _flex_operator(model)):
        raise GateError(
            f"{settings.goals[0]} cannot be measured, because LiteRT cannot run {name} in {model.path}. "
            "Nothing was written. Leave out the goal, or end the model before that operator with --cut-at."
        )


def without_partial_score(proof: Proof, model: Model) -> Proof:
    if proof.score is None or not (name := _flex_operator(model)):
        return proof
    warning = f"The output was not measured, because LiteRT cannot run {name}."
    return Proof("validated", None, proof.size, [*proof.warnings, warning])


def _flex_operator(model: Model) -> str | None:
    operators = (op for entry in model.entry_graphs() for graph in entry.with_callees() for op in graph.operators)
    return next((op.custom_code for op in operators if op.custom_code.startswith("Flex")), None)
