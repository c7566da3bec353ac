"""Metadata that describes one exact graph, and would mislead once operators or tensors change."""

from __future__ import annotations

from qtool.model import Model

MIN_RUNTIME_KEY, REQUIRED_CODE_KEY = "min_runtime_version", "qtool.requires"

_KEYS = {
    MIN_RUNTIME_KEY,  # these two follow from the operators
    REQUIRED_CODE_KEY,
    "model_control_dependencies",  # the rest name operators or tensors by index
    "OfflineMemoryAllocation",
    "ONE_execution_plan_table",
    "ONE_op_table",
    "ONE_source_table",
}


def remember_structure(model: Model) -> None:
    if described := {key: model.metadata[key] for key in _KEYS & model.metadata.keys()}:
        model.extras["described_structure"] = described, _structure(model)


def current_metadata(model: Model) -> dict[str, bytes]:
    """The model's metadata, less the entries that were read with it and that edits have made stale."""
    described, structure = model.extras.get("described_structure", ({}, None))
    if not described or structure == _structure(model):
        return dict(model.metadata)
    return {key: content for key, content in model.metadata.items() if described.get(key) != content}


def _structure(model: Model) -> list[object]:
    return [
        (
            [(op.kind, op.version, op.name) for op in graph.operators],
            [(t.name, t.dtype, t.shape) for t in graph.tensors],
        )
        for graph in model.graphs
    ]
