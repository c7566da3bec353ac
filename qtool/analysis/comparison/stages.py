"""Divides a graph's tensors into stages, so that a probe of one stage holds few of them and skips what comes before."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import accumulate

from qtool.data.mapping import spill
from qtool.evaluation.sensitivity import Overwriting, SensitivityProbe, Sessions
from qtool.model import Array, Graph, Model, Tensor
from qtool.runtime.litert import Session
from qtool.runtime.subgraph import extract_subgraph
from qtool.workloads.calibration.collect import holds_state
from qtool.workloads.executor import Calls, Dataflow

Values = Mapping[Tensor, Array]

# Each run of a probe copies its stage's values twice, and each stage loads the weights. This is the least in a stage.
_STAGE_VALUES = 1 << 21


def in_stages(graph: Graph, tensors: Sequence[Tensor], is_sequence: bool) -> list[list[Tensor]]:
    """In the order of the graph. State can carry an error back to earlier operators, so then there is one stage."""
    if is_sequence or any(map(holds_state, graph.operators)) or any(tensor.is_variable for tensor in graph.tensors):
        return [list(tensors)]
    limit = _stage_values(graph)
    stages: list[list[Tensor]] = []
    wanted, size = set(tensors), limit
    for results in (graph.inputs, *(op.outputs for op in graph.operators)):
        if own := [tensor for tensor in results if tensor in wanted]:
            if size >= limit:
                stages.append([])
                size = 0
            stages[-1] += own
            size += sum(tensor.size for tensor in own)
    return stages


def _stage_values(graph: Graph) -> int:
    return max(_STAGE_VALUES, sum(tensor.size for tensor in graph.tensors if tensor.is_constant))


class SpilledValues(Mapping[Tensor, Array]):
    """Copies in a scratch file, from which each stage reads its own."""

    def __init__(self, values: Values) -> None:
        self._file = spill(array.tobytes() for array in values.values())
        offsets = accumulate((array.nbytes for array in values.values()), initial=0)
        self._views = {
            tensor: self._file.view(offset, array.shape, array.dtype)
            for (tensor, array), offset in zip(values.items(), offsets, strict=False)
        }

    def __getitem__(self, tensor: Tensor) -> Array:
        return self._file.take(self._views[tensor])

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)


class StageProbe:
    """Overwrites the tensors of one stage, and runs as little of the graph as gives `outputs`."""

    def __init__(
        self, model: Model, graph_index: int, stage: list[Tensor], known: Sequence[Tensor], outputs: list[Tensor]
    ) -> None:
        """`known` are the tensors of all stages. Those that this one cannot change are fed, and not computed."""
        graph = model.graphs[graph_index]
        self._stage, self._sample_inputs = stage, graph.inputs
        if len(stage) < len(known):
            flow = Dataflow([Calls(graph)])
            unchanged = set(known) - flow.downstream(stage, graph.operators)
            operators, read = flow.upstream([*outputs, *stage], {*graph.inputs, *unchanged})
            model, graph_index = extract_subgraph(model, operators, outputs), 0
            fed = read - model.graphs[0].producers().keys()
            model.graphs[0].inputs = [tensor for tensor in graph.tensors if tensor in fed]
            model.graphs[0].list_new_tensors()
        self.inputs, self._graph_index = model.graphs[graph_index].inputs, graph_index
        probe = SensitivityProbe(model, graph_index, stage)
        self.program, self.computed = probe.program, probe.computed

    def sessions(self, keep_tensors: bool = False) -> Sessions:
        return Sessions(self.program, self._graph_index, keep_tensors=keep_tensors)

    def runner(self, session: Session, steps: Sequence[Values], chosen: Container[Tensor]) -> _StageRunner:
        """Each step holds values for the stage, and for those of `inputs` that are not to come from the sample."""
        positions = {position for position, tensor in enumerate(self._stage) if tensor in chosen}
        overwriting = Overwriting(session, [[values[tensor] for tensor in self._stage] for values in steps], positions)
        feeds = ({t: values[t] for t in self.inputs if t in values and t not in self._stage} for values in steps)
        return _StageRunner(overwriting, self._sample_inputs, self.inputs, feeds)


class _StageRunner:
    """Takes the samples of the whole graph."""

    def __init__(self, probe: Overwriting, ports: list[Tensor], inputs: list[Tensor], feeds: Iterator[Values]) -> None:
        self._probe, self._ports, self._inputs, self._feeds = probe, ports, inputs, feeds

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        values = {**dict(zip(self._ports, sample, strict=True)), **next(self._feeds)}
        return self._probe.run([values[tensor] for tensor in self._inputs], reset)
