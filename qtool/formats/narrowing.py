"""Spells ONE's QUANTIZE from int16 to uint8, which LiteRT lacks, for a TFLite file."""

from __future__ import annotations

from qtool.model import Model, Operator
from qtool.model.origins import store_origins, stored_origins


def narrowed_through_int8(model: Model) -> Model:
    """Gives the same codes: the first step rounds and clamps alike, and the second only adds 128."""
    if not any(map(_narrows_to_uint8, model.operators())):
        return model
    model = model.copy()
    origins = stored_origins(model)
    for graph in model.graphs:
        graph.operators = [step for op in graph.operators for step in _steps(op)]
        graph.list_new_tensors()
    if origins is not None:  # they have an entry for every tensor
        for tensor in model.tensors():
            tensor.origin = origins.get(tensor)
        store_origins(model)
    return model


def _narrows_to_uint8(op: Operator) -> bool:
    return op.kind == "QUANTIZE" and (op.operand(0).dtype, op.outputs[0].dtype) == ("int16", "uint8")


def _steps(op: Operator) -> list[Operator]:
    if not _narrows_to_uint8(op) or not (unsigned := op.outputs[0].quantization):
        return [op]
    signed = unsigned._replace(zero_point=unsigned.zero_point - 128)
    halfway = op.outputs[0].replace(name=f"{op.name}/int8", dtype="int8", quantization=signed)
    return [op.replace(outputs=[halfway]), op.replace(inputs=[halfway])]
