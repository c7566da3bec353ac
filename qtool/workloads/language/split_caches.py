"""An export for NPUs leaves its rotary embeddings, its masks and the writing of its caches to an auxiliary model."""

from __future__ import annotations

from qtool.model import Model, Signature, Tensor
from qtool.transforms.editing import redirect_readers


def join_auxiliary(model: Model, auxiliary: Model) -> None:
    """Puts those steps into the signatures that they serve: `prefill_rope_128` goes ahead of `prefill_128`."""
    for signature in model.signatures:
        phase, separator, length = signature.key.partition("_")
        helpers = {each.key: each for each in auxiliary.copy().signatures}
        rope, mask, update = (
            helpers.get(f"{phase}_{step}{separator}{length}") for step in ("rope", "mask", "cache_update")
        )
        _chain(signature, [step for step in (rope, mask, signature, update) if step])
    model.graphs = list(dict.fromkeys(callee for graph in model.graphs for callee in graph.with_callees()))


def _chain(whole: Signature, steps: list[Signature]) -> None:
    """Each step reads the ports of the same name that earlier ones read or wrote."""
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    known: dict[str, Tensor] = {}
    for step in steps:
        shared = {name: t for name, t in step.inputs.items() if name in known and known[name].shape == t.shape}
        redirect_readers(step.graph, {tensor: known[name] for name, tensor in shared.items()})
        own = {name: tensor for name, tensor in step.inputs.items() if name not in shared}
        inputs |= {f"{step.key}/{name}" if name in inputs else name: tensor for name, tensor in own.items()}
        outputs = {name: tensor for name, tensor in outputs.items() if name not in shared} | step.outputs
        known |= own | step.outputs
    graph = whole.graph
    graph.operators = [op for step in steps for op in step.graph.operators]
    graph.inputs, graph.outputs = list(inputs.values()), list(outputs.values())
    whole.inputs, whole.outputs = inputs, outputs
    graph.tidy()
