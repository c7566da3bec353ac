"""Quantizes random graphs, and runs each result on all of LiteRT's kernel sets with data that it has not seen.

    python -m tests.fuzz.graphs --count 1000

A seed fails if a result is refused or does not run, if the kernel sets disagree, or if more effort makes it worse.
"""

import argparse
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import qtool
from tests.fuzz.graph_maker import make_case
from tests.support import litert

# Seeds take these in turn. Ports stay float, so that every result is fed alike.
OPTIONS = (
    {},
    {"prefer": "integer"},
    {"mode": "int16"},
    {"mode": "dynamic"},
    {"granularity": "per-tensor", "mode": "int8"},
    {"target": "tflite-micro", "input_type": "float32", "output_type": "float32"},
    {"weights": "int4", "mode": "int8"},
)
_BEST_EVERY = 5  # shares no factor with the number of options, so each gets its turn
_MAX_LOSS_DB = 3
_MAX_DISAGREEMENT_DB = 3
_DYNAMIC_DISAGREEMENT_DB = 6  # there each kernel picks its input's scale, and a symmetric one can cost a bit
_EXACT_DB = 60  # above this, a few codes that round the other way make many dB


def outputs_of(path, data, kernels):
    interpreter = Interpreter(str(path), num_threads=1, experimental_op_resolver_type=litert.RESOLVERS[kernels])
    outputs = []
    for signature, arrays in data.items():
        call = interpreter.get_signature_runner(signature)
        samples = zip(*arrays.values(), strict=True)
        results = [call(**{name: x[None] for name, x in zip(arrays, sample, strict=True)}) for sample in samples]
        outputs += [np.stack([result[name] for result in results]) for name in sorted(results[0])]
    return outputs


def measure(seed, folder):
    """The SQNR of the worst output, by effort and kernel set."""
    options, original, result = options_for(seed), folder / "float.tflite", folder / "quantized.tflite"
    case = make_case(seed, most_signatures=1) if "target" in options else make_case(seed)  # a device calls only one
    qtool.save(case.model, original)
    expected, figures = outputs_of(original, case.fresh, "builtin"), {}
    for effort in ("fast", "normal", "best")[: 2 if seed % _BEST_EVERY else 3]:
        qtool.quantize(original, case.calibration, output=result, effort=effort, threads=1, **options)
        figures[effort] = {
            kernels: round(litert.sqnr(expected, outputs_of(result, case.fresh, kernels)), 1)
            for kernels in litert.RESOLVERS
        }
    return figures


def options_for(seed):
    return OPTIONS[seed % len(OPTIONS)]


def faults_in(figures, options):
    allowed = _DYNAMIC_DISAGREEMENT_DB if options.get("mode") == "dynamic" else _MAX_DISAGREEMENT_DB
    for effort, by_kernels in figures.items():
        worst, best = min(by_kernels.values()), max(by_kernels.values())
        if not all(figure > 0 for figure in by_kernels.values()):
            yield f"{effort} is destroyed"
        elif worst < min(best - allowed, _EXACT_DB):
            yield f"the kernel sets disagree at {effort}"
        if worst < min(min(figures["fast"].values()) - _MAX_LOSS_DB, _EXACT_DB):
            yield f"{effort} is worse than fast"


def failure_of(seed):
    with tempfile.TemporaryDirectory(prefix="qtool-fuzz-") as folder:
        try:
            figures = measure(seed, Path(folder))
        except Exception:
            return traceback.format_exc()
    faults = list(faults_in(figures, options_for(seed)))
    return f"{', '.join(faults)}: {figures}" if faults else None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    options, failed = parser.parse_args(), []
    for seed in range(options.first, options.first + options.count):
        print(f"Seed {seed}", end="\r", flush=True)  # it stays on the screen if native code crashes
        if failure := failure_of(seed):
            print(f"Seed {seed}, with {options_for(seed)}: {failure}", flush=True)
            failed.append(seed)
    print(f"{options.count} graphs, {len(failed)} failed")
    if failed:
        sys.exit(f"Run one again with: --first {failed[0]} --count 1")


if __name__ == "__main__":
    main()
