"""Operators, graphs and models. They refer to each other as objects; only files use indices."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from qtool.model.conversion import Conversion
from qtool.model.tensor import Tensor


@dataclass(eq=False, repr=False)
class Operator:
    """`options` uses the TFLite schema's field names, in snake case; a missing key means the schema's default.

    `padding` and `fused_activation_function` hold the enum's name ("SAME", "RELU6"), fields of type TensorType
    hold a dtype ("int32"), and other enums hold numbers.
    """

    kind: str  # the builtin's name, such as "CONV_2D", or "CUSTOM"
    inputs: list[Tensor | None]  # None is an omitted optional input
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    version: int = 1
    subgraphs: dict[str, Graph] = field(default_factory=dict)  # by option name, such as "body_subgraph_index"
    intermediates: list[Tensor] = field(default_factory=list)
    custom_code: str = ""
    custom_options: bytes = b""
    extras: dict[str, Any] = field(default_factory=dict)  # what only `formats` understands

    def __repr__(self) -> str:
        return f"Operator({self.label} -> {self.name!r})"

    @property
    def name(self) -> str:
        """Files do not name operators, so each goes by its first output."""
        return self.outputs[0].name if self.outputs else self.label

    @property
    def label(self) -> str:
        return self.custom_code or self.kind

    @property
    def activation(self) -> str:
        return str(self.options.get("fused_activation_function", "NONE"))

    def input(self, position: int | None) -> Tensor | None:
        return self.inputs[position] if position is not None and position < len(self.inputs) else None

    def operand(self, position: int) -> Tensor:
        """An input that this kind of operator cannot omit."""
        tensor = self.inputs[position]
        assert tensor is not None
        return tensor

    @property
    def operands(self) -> list[Tensor]:
        return list(filter(None, self.inputs))

    def replace(self, **changes: Any) -> Operator:
        """A new operator that differs in the given fields, and shares no list or options with this one."""
        own: dict[str, Any] = {
            "inputs": list(self.inputs),
            "outputs": list(self.outputs),
            "options": dict(self.options),
        }
        return Operator(**vars(self) | own | changes)


@dataclass(eq=False, repr=False)
class Graph:
    """One subgraph. Its operators stand in the order of execution."""

    name: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]  # in the order of execution
    tensors: list[Tensor] = field(default_factory=list)  # in the file's order; call `tidy` after edits
    extras: dict[str, Any] = field(default_factory=dict)

    def used_tensors(self) -> Iterator[Tensor]:
        yield from self.inputs
        for op in self.operators:
            yield from op.operands
            yield from op.intermediates
            yield from op.outputs
        yield from self.outputs

    def tidy(self) -> None:
        """Makes `tensors` list exactly the tensors in use, keeping the order of those already listed."""
        used = dict.fromkeys(self.used_tensors())
        self.tensors = list(dict.fromkeys(tensor for tensor in self.tensors if tensor in used) | used)

    def list_new_tensors(self) -> None:
        """As `tidy`, but unused tensors stay, so that every listed one keeps its index."""
        self.tensors = list(dict.fromkeys([*self.tensors, *self.used_tensors()]))

    def with_callees(self) -> list[Graph]:
        """This graph, then every graph that it calls, however indirectly."""
        graphs = [self]
        for graph in graphs:
            called = dict.fromkeys(callee for op in graph.operators for callee in op.subgraphs.values())
            graphs += [callee for callee in called if callee not in graphs]
        return graphs

    def producers(self) -> dict[Tensor, Operator]:
        return {tensor: op for op in self.operators for tensor in op.outputs}

    def consumers(self) -> defaultdict[Tensor, list[Operator]]:
        """Each tensor's readers; an operator that reads it twice is listed once."""
        readers: defaultdict[Tensor, list[Operator]] = defaultdict(list)
        for op in self.operators:
            for tensor in dict.fromkeys(op.operands):
                readers[tensor].append(op)
        return readers


@dataclass(eq=False)
class Signature:
    """A named way into a graph."""

    key: str
    graph: Graph
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclass(eq=False, repr=False)
class Model:
    """A TFLite or Circle model as plain data."""

    graphs: list[Graph]  # the first is the main one
    signatures: list[Signature] = field(default_factory=list)
    metadata: dict[str, bytes] = field(default_factory=dict)
    attachments: dict[str, bytes] = field(default_factory=dict)  # members of the appended ZIP, such as labels
    description: str = ""
    format: str = "tflite"  # or "circle"
    path: str = "<model>"  # the file that it came from, for messages
    is_bundled: bool = False  # it is a section of a LiteRT-LM bundle
    conversion: Conversion | None = None  # if `path` is an ONNX file
    extras: dict[str, Any] = field(default_factory=dict)

    def operators(self) -> Iterator[Operator]:
        return (op for graph in self.graphs for op in graph.operators)

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for graph in self.graphs for tensor in graph.tensors)

    def entry_graphs(self) -> list[Graph]:
        """The graphs that a user calls, as opposed to the bodies of loops and branches."""
        return list(dict.fromkeys([self.graphs[0], *(signature.graph for signature in self.signatures)]))

    def copy(self) -> Model:
        """A model that can be edited freely. Buffers are shared, and each graph keeps the order of its tensors."""
        return self.copy_with_tensor_map()[0]

    def copy_with_tensor_map(self) -> tuple[Model, dict[Tensor, Tensor]]:
        """The copy, and each tensor's twin in it."""
        tensor_map = {
            t: t.replace() for graph in self.graphs for t in dict.fromkeys([*graph.tensors, *graph.used_tensors()])
        }

        def each(tensors: list[Tensor]) -> list[Tensor]:
            return [tensor_map[tensor] for tensor in tensors]

        def ports(named: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor_map[tensor] for name, tensor in named.items()}

        graphs = {g: Graph(g.name, each(g.inputs), each(g.outputs), [], each(g.tensors), g.extras) for g in self.graphs}
        for graph, twin in graphs.items():
            twin.operators = [
                op.replace(
                    inputs=[tensor and tensor_map[tensor] for tensor in op.inputs],
                    outputs=each(op.outputs),
                    intermediates=each(op.intermediates),
                    subgraphs={key: graphs[callee] for key, callee in op.subgraphs.items()},
                )
                for op in graph.operators
            ]
        model = copy.copy(self)
        model.graphs = list(graphs.values())
        model.signatures = [
            Signature(s.key, graphs[s.graph], ports(s.inputs), ports(s.outputs)) for s in self.signatures
        ]
        model.metadata, model.attachments, model.extras = dict(self.metadata), dict(self.attachments), dict(self.extras)
        return model, tensor_map
