"""Applies a target's rules to a finished model, whoever quantized it. Nothing is run, and no weights are read."""

from __future__ import annotations

from collections.abc import Iterator

from qtool.model import Model, Operator, Tensor
from qtool.model.dtypes import code_range
from qtool.operators import Trait, has_trait
from qtool.targets import activation_rules, weight_rules
from qtool.targets.finding import Finding
from qtool.targets.modes import STATIC
from qtool.targets.target import Target
from qtool.targets.view import OperatorView, same_parameters, scale, zero_point
from qtool.transforms.useful_ranges import keeps_values

EXPORT_WITHOUT, EXPORT_DIFFERENTLY = "Export the model without this operator.", "Export it differently."


def findings(model: Model, target: Target) -> list[Finding]:
    """Errors first, then in the order of execution."""
    found = [finding for tensor in model.tensors() for finding in _parameters(tensor)]
    if not found:  # the other rules compute with the parameters
        on_cpu = _float_endings(model) if target.integer_only else set()
        with_lookups = _index_arithmetic(model, target) if target.integer_only else set()
        for op in model.operators():
            if op in with_lookups:
                found.append(_fallback(OperatorView(op, target), "it prepares the indices of a GATHER"))
            elif op not in on_cpu:
                found += _operator(op, target)
        found += _variables(model, target)
        found += target.model_findings(model)
    return sorted(dict.fromkeys(found), key=lambda finding: finding.severity != "error")


def _float_endings(model: Model) -> set[Operator]:
    """What only lays out an accelerator's results in float. The runtime does that once the accelerator has finished."""
    found: set[Operator] = set()
    for graph in model.entry_graphs():
        unpacked: set[Tensor] = set()
        for op in graph.operators:
            values = {tensor for tensor in op.operands if not tensor.is_constant and tensor.dtype != "int32"}
            lays_out = (keeps_values(op) or has_trait(op, Trait.ARITHMETIC)) and values <= unpacked
            if values and (op.kind == "DEQUANTIZE" or lays_out):
                unpacked.update(op.outputs)
                found.add(op)
    return found if any(has_trait(op, Trait.JOINS) for op in found) else set()


def _index_arithmetic(model: Model, target: Target) -> set[Operator]:
    """Whatever runs a GATHER that the accelerator lacks can also work out its indices, as Keras's Embedding does."""
    found: set[Operator] = set()
    for graph in model.entry_graphs():
        indices: set[Tensor] = set()
        for op in reversed(graph.operators):
            if op.kind == "GATHER" and target.fallback(op, "int8"):
                indices.add(op.operand(1))
            elif indices.intersection(op.outputs) and all(map(_is_plain_integer, op.operands)):
                indices.update(op.operands)
                found.add(op)
    return found


def _is_plain_integer(tensor: Tensor) -> bool:
    return tensor.dtype in ("bool", "int32", "int64") and not tensor.quantization


def _fallback(view: OperatorView, obstacle: str) -> Finding:
    runs = "runs" if view.target.evidence == "run" else "may run"
    remedy = "Accept the cost, or quantize fully and export the model without this operator."
    return view.finding("warning", "cpu-fallback", f"{view.op.label} {runs} on the CPU, because {obstacle}", remedy)


def _parameters(tensor: Tensor) -> Iterator[Finding]:
    """Loading has refused what is negative, not finite or of the wrong length."""
    if tensor.quantization is None or tensor.dtype not in STATIC:
        return
    low, high = code_range(tensor.dtype)
    if not tensor.is_constant and scale(tensor) == 0:
        message = "Its scale is zero."
    elif not low <= zero_point(tensor) <= high:
        message = f"Its zero point lies outside {tensor.dtype}."
    else:
        return
    yield Finding("error", tensor.name, "invalid-parameters", message, "Quantize the float model again.", "read")


def _operator(op: Operator, target: Target) -> Iterator[Finding]:
    view = OperatorView(op, target)
    precision = view.precision
    if fault := target.kernel_fault(op, precision):
        runs_in_float = not target.kernel_fault(op, "float32")
        missing = "Register one in your application." if op.custom_code else EXPORT_WITHOUT
        yield view.finding("error", "kernel", fault, view.requantize if runs_in_float else missing)
        return
    if fault := target.operand_fault(op, precision):
        runs_in_float = not target.operand_fault(op, "float32")
        yield view.finding("error", "operands", fault, view.requantize if runs_in_float else EXPORT_DIFFERENTLY)
    if obstacle := target.fallback(op, precision):
        yield _fallback(view, obstacle)
    for rule in target.operator_rules:
        yield from rule(view)
    yield from _recorded(view, target) if view.record else _unrecorded(view)


def _recorded(view: OperatorView, target: Target) -> Iterator[Finding]:
    if view.precision == "float32":
        return
    faults = [fault for weights in view.weights for fault in weight_rules.stored_form(view, weights, view.precision)]
    if view.precision in STATIC:
        faults += activation_rules.operand_types(view)
    yield from faults
    if view.precision in STATIC and not faults:
        for rule in (*activation_rules.RULES, weight_rules.bias_rules, *target.integer_rules):
            yield from rule(view)


def _unrecorded(view: OperatorView) -> Iterator[Finding]:
    op, target = view.op, view.target
    if op.kind == "DEQUANTIZE" and op.operand(0).is_constant:
        yield from weight_rules.stored_form(view, op.operand(0), "weight-only")
    elif op.kind in ("QUANTIZE", "DEQUANTIZE"):
        source, result = op.operand(0).dtype, op.outputs[0].dtype
        if not target.can_convert(source, result):
            message = f"{target.title} refuses or miscomputes {op.kind} from {source} to {result}"
            yield view.finding("error", "conversion", message, view.requantize)
    elif op.subgraphs:
        yield from _calls(view)
    elif op.kind in target.float_only and any(t.quantization and t.dtype in STATIC for t in op.outputs):
        remedy = f"Keep it float, with --keep-float {op.kind}."
        yield view.finding("error", "kernel", f"{target.title} has no integer kernel for {op.kind}", remedy)


def _calls(view: OperatorView) -> Iterator[Finding]:
    """Values cross into and out of a subgraph as raw codes."""
    for outer, inner in _crossings(view.op):
        if not same_parameters(outer, inner):
            message = f"{view.op.kind} hands over raw codes, but {inner.name!r} has another type, scale or zero point"
            yield view.finding("error", "subgraph-scale", message, view.requantize, outer, read=True)


def _crossings(op: Operator) -> Iterator[tuple[Tensor, Tensor]]:
    if op.kind not in ("IF", "WHILE", "STABLEHLO_COMPOSITE"):
        return
    for option, graph in op.subgraphs.items():
        yield from zip(op.operands[op.kind == "IF" :], graph.inputs, strict=False)
        if option != "cond_subgraph_index":
            yield from zip(op.outputs, graph.outputs, strict=False)
    if op.kind == "WHILE":
        yield from zip(op.operands, op.outputs, strict=False)


def _variables(model: Model, target: Target) -> Iterator[Finding]:
    handles = [op for op in model.operators() if op.kind == "VAR_HANDLE"]
    names = {op.outputs[0]: (op.options.get("container"), op.options.get("shared_name")) for op in handles}
    first_values: dict[object, Tensor] = {}
    for op in model.operators():
        if op.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE") and op.operand(0) in names:
            value = op.outputs[0] if op.outputs else op.operand(1)
            first = first_values.setdefault(names[op.operand(0)], value)
            if not same_parameters(first, value):
                view = OperatorView(op, target)
                message = f"a variable holds raw codes, but {first.name!r} has another type, scale or zero point"
                yield view.finding("error", "variable-scale", message, view.requantize, value)
