"""Runs model files on LiteRT without qtool's own runtime, so that tests judge it from outside."""

from importlib.metadata import version

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from qtool.targets.litert_versions import FAULTS

VERSION = tuple(map(int, version("ai-edge-litert").split(".")[:2]))
RESOLVERS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


def has_fault(kind, weights):
    """Whether the installed LiteRT is known to get this operator wrong, with weights of this form."""
    fault = [fault for fault in FAULTS if kind in fault.kinds.split() and weights in fault.weights.split()][-1]
    return tuple(map(int, fault.fixed_in.removeprefix("litert-").split("."))) > VERSION


def run(path, arrays, kernels="xnnpack"):
    """Real-valued outputs, stacked. `arrays` has one array for each input, with samples along axis 0."""
    interpreter = Interpreter(model_path=str(path), experimental_op_resolver_type=RESOLVERS[kernels])
    interpreter.allocate_tensors()
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    results = [[] for _ in outputs]
    for sample in zip(*arrays, strict=True):
        interpreter.reset_all_variables()
        for port, values in zip(inputs, sample, strict=True):
            scale, zero_point = port["quantization"]
            if scale:
                limits = np.iinfo(port["dtype"])
                values = np.clip(np.round(values / scale) + zero_point, limits.min, limits.max)
            interpreter.set_tensor(port["index"], np.asarray(values, port["dtype"]).reshape(port["shape"]))
        interpreter.invoke()
        for port, result in zip(outputs, results, strict=True):
            values, (scale, zero_point) = interpreter.get_tensor(port["index"]), port["quantization"]
            result.append((values.astype(np.float32) - zero_point) * scale if scale else values)
    return [np.stack(result) for result in results]


def run_resized(path, values):
    """Of a model with one input, which takes the shape of these values."""
    interpreter = Interpreter(str(path))
    interpreter.resize_tensor_input(port := interpreter.get_input_details()[0]["index"], values.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(port, values)
    interpreter.invoke()
    return [interpreter.get_tensor(interpreter.get_output_details()[0]["index"])]


def sqnr(expected, actual):
    """In dB, of the worst of two lists of outputs."""
    figures = []
    for wanted, got in zip(expected, actual, strict=True):
        wanted, got = np.asarray(wanted, np.float64), np.asarray(got, np.float64)
        noise = np.square(wanted - got).sum()
        figures.append(10 * np.log10(np.square(wanted).sum() / noise) if noise else 200.0)
    return float(np.min(figures))
