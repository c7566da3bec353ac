"""How time and memory grow with samples, operators and weights."""

import subprocess
import sys

import numpy as np

import qtool
from benchmarks.cases import Case
from benchmarks.processes import QUIET, megabytes, seconds
from qtool.model import Graph, LazyBuffer, Model, Operator, Tensor, constant

LARGE_WIDTH, LARGE_LAYERS = 8192, 12  # 3.2 GB of float weights
CHAIN_LAYERS = {"fast": 1000, "normal": 200}  # enough to outweigh start-up

_RUN_BOTH = """
import sys, numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
def run(path):
    model = Interpreter(path, experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
    model.allocate_tensors()
    port = model.get_input_details()[0]
    model.set_tensor(port["index"], np.random.default_rng(0).standard_normal(port["shape"], np.float32))
    model.invoke()
    return model.get_tensor(model.get_output_details()[0]["index"])
exact, actual = map(run, sys.argv[1:])
print(10 * np.log10(np.square(exact).sum() / np.square(exact - actual).sum()))
"""


def dense_chain(layers, width):
    """Its weights are drawn while they are written, and keep the signal's size."""

    def weights(seed):
        def rows():
            random = np.random.default_rng(seed)
            for _ in range(width // 32):
                yield (random.random((32, width), np.float32) - 0.5) * np.float32((12 / width) ** 0.5)

        return Tensor(f"weights{seed}", (width, width), data=LazyBuffer(4 * width * width, rows))

    tensors = [Tensor(f"x{index}", (1, width)) for index in range(layers + 1)]
    operators = [
        Operator("FULLY_CONNECTED", [tensors[i], weights(i), constant(f"bias{i}", np.zeros(width))], [tensors[i + 1]])
        for i in range(layers)
    ]
    graph = Graph("main", tensors[:1], tensors[-1:], operators)
    graph.tidy()
    return Model([graph])


def _growth(name, small, large, effort):
    commands = [case.quantize("--effort", effort) for case in (small, large)]
    times, memory = seconds(commands), [megabytes(each, "RssAnon") for each in commands]
    return {"ten times the": name, "effort": effort, "time": times[1] / times[0], "memory": memory[1] / memory[0]}


def growth(corpus):
    for case in corpus.cases("resnet8", "mobilenet_v1"):
        loaded = np.load(case.calibration)
        samples = loaded if isinstance(loaded, np.ndarray) else loaded["arr_0"]
        many = case._replace(calibration=corpus.scratch / "many.npy")
        np.save(many.calibration, np.concatenate([samples] * 10))
        for effort in ("fast", "normal"):
            yield _growth(f"samples, {case.name}", case, many, effort)
    np.save(data := corpus.scratch / "noise.npy", np.random.default_rng(0).standard_normal((100, 64), np.float32))
    chains = [Case("", corpus.scratch / f"chain{n}.tflite", data, corpus.scratch / "out.tflite", None) for n in (1, 2)]
    for effort, layers in CHAIN_LAYERS.items():
        for case, count in zip(chains, (layers, 10 * layers), strict=True):
            qtool.save(dense_chain(count, 64), case.model)
        yield _growth(f"operators, from {layers}", *chains, effort)


def large_model(corpus):
    case = Case("large", corpus.scratch / "large.tflite", None, corpus.scratch / "large.dynamic.tflite", None)
    size = qtool.save(dense_chain(LARGE_LAYERS, LARGE_WIDTH), case.model)
    command = case.quantize(data=False)
    row = {"bytes": size, "seconds": seconds([command], 1)[0], "resident MB": megabytes(command)}
    check = [sys.executable, "-c", _RUN_BOTH, case.model, case.output]
    yield row | {"SQNR in dB": float(subprocess.run(check, **QUIET | {"stdout": subprocess.PIPE}, check=True).stdout)}
