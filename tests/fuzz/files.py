"""Runs qtool's command lines on damaged models and data: python -m tests.fuzz.files --count 10000

A case fails on a traceback, a signal, exit 4, a hang, more than 2 GB of memory, or an exit 0 whose output does not
load. Each case follows from the seed and its number alone: --first N --count 1 repeats it. Needs fork.
"""

import argparse
import importlib
import os
import pkgutil
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from PIL import Image

import qtool
from qtool.cli.main import main as qtool_main
from tests.fuzz import mutations
from tests.support import format_models
from tests.support.paths import SAMPLES

MAX_SECONDS = 60
MAX_MEMORY = 2 << 30
SAMPLE_COUNT = 4
TARGETS = ("litert", "tflite-micro", "ethos-u", "one", "onert", "onert-micro")


class Seed(NamedTuple):
    model: Path
    data: Path
    places: np.ndarray
    float_model: Path


class Result(NamedTuple):
    status: int  # minus the signal, if one ended the process
    memory: int
    log: str


def in_child(work, folder):
    """Forks from this warm process, so that a case costs no imports."""
    log = folder / "log.txt"
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            os.chdir(folder)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(output, 1)
            os.dup2(output, 2)
            resource.setrlimit(resource.RLIMIT_DATA, (2 * MAX_MEMORY,) * 2)  # spares the machine, and still fails
            signal.alarm(MAX_SECONDS)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(70)
    _, status, usage = os.wait4(pid, 0)
    memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Result(os.waitstatus_to_exitcode(status), memory, log.read_text(errors="replace"))


def run_qtool(arguments, folder):
    def work():
        sys.argv = ["qtool", *map(str, arguments)]
        qtool_main()

    return in_child(work, folder)


def require_loadable(path):
    model = qtool.load(path)
    if model.format == "tflite" and all(op.kind != "CUSTOM" for op in model.operators()):
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        Interpreter(model_path=str(path), experimental_op_resolver_type=kernels).allocate_tensors()


def fault_of(result, folder):
    """What the command did wrong, if anything."""
    outputs = [*folder.glob("out.*"), *folder.glob(".qtool-*")]
    if result.status == -signal.SIGALRM:
        return "a hang"
    if result.status not in (0, 1, 2, 3) or "Traceback (most recent call last)" in result.log:
        return f"exit {result.status}"
    if result.memory > MAX_MEMORY:
        return f"{result.memory >> 20} MB of memory"
    if result.status and outputs:
        return f"exit {result.status}, with a file left behind"
    for path in outputs:
        if path.suffix in (".tflite", ".circle") and in_child(partial(require_loadable, path), folder).status:
            return "an output that does not load"
    return None


def make_seeds(folder, extra_models):
    models = [format_models.convolutional(), format_models.attention(), format_models.branching()]
    models += [format_models.normalizing_circle(), format_models.blockwise()[0], format_models.sparse((2, 2))[0]]
    paths = [folder / f"seed{index}.{model.format}" for index, model in enumerate(models)]
    for model, path in zip(models, paths, strict=True):
        qtool.save(model, path)
    seeds = []
    for index, path in enumerate([*paths, SAMPLES / "digits.tflite", *extra_models]):
        random, data, quantized = (
            np.random.default_rng(0),
            folder / f"data{index}.npz",
            folder / f"q{index}{path.suffix}",
        )
        inputs = qtool.load(path).graphs[0].inputs
        np.savez(data, *[(4 * random.random((SAMPLE_COUNT, *x.shape))).astype(x.dtype) for x in inputs])
        seeds.append(Seed(path, data, mutations.structure_places(path), path))
        if run_qtool(["quantize", path, "--data", data, "--effort", "fast", "-o", quantized], folder).status == 0:
            seeds.append(Seed(quantized, data, mutations.structure_places(quantized), path))
    return seeds


def make_data_files(folder, seed):
    """The first seed's samples in each form, and the other files that commands read."""
    folder.mkdir()
    samples = np.load(seed.data)["arr_0"][:, 0]
    np.save(folder / "samples.npy", samples)
    np.savez(folder / "samples.npz", image=samples)
    np.savez_compressed(folder / "compressed.npz", samples)
    np.savetxt(folder / "samples.csv", samples.reshape(SAMPLE_COUNT, -1), "%.3f", ",")
    samples[0].tofile(folder / "one.bin")
    for extension in ("png", "jpg", "bmp"):
        Image.fromarray((samples[0] * 60).astype(np.uint8)).save(folder / f"one.{extension}")
    (folder / "list.txt").write_text(f"{folder / 'one.bin'}\n" * 2)
    (folder / "labels.txt").write_text("0\n1\n2\n3\n")
    (folder / "recipe.json").write_text('{"version": 1, "mode": "int8", "effort": "fast", "keep_float": ["MEAN"]}')
    run_qtool(["calibrate", seed.model, seed.data, "-o", folder / "ranges.json"], folder.parent)
    if importlib.util.find_spec("h5py"):
        with importlib.import_module("h5py").File(folder / "samples.h5", "w") as file:
            for index, sample in enumerate(samples):
                file[f"value/{index}/0"] = sample[None]
    return sorted(folder.iterdir())


def model_case(random, seeds, folder):
    seed = random.choice(seeds)
    model = folder / f"model{seed.model.suffix}"
    if random.random() < 0.5:
        model.write_bytes(mutations.damage_bytes(seed.model.read_bytes(), random, seed.places))
    else:
        model.write_bytes(mutations.damage_meaning(seed.model, random))
    reading = [
        ["inspect", model],
        ["inspect", "tensor", model, random.randrange(12)],
        ["check", model, "--target", random.choice(TARGETS)],
        ["convert", model, "-o", random.choice(("out.tflite", "out.circle", "out.cc"))],
        ["compare", seed.float_model, model, "--data", seed.data],
    ]
    quantize = ["quantize", model, "-o", f"out{model.suffix}", "--effort", random.choice(("fast", "fast", "normal"))]
    quantizing = [
        quantize,
        [*quantize, "--mode", random.choice(("weight-only", "float16"))],
        [*quantize, "--data", seed.data],
        [*quantize, "--data", seed.data],
        [*quantize, "--data", seed.data, "--mode", "int16"],
    ]
    return random.choice(reading + quantizing * (seed.model == seed.float_model))


def data_case(random, seed, files, folder):
    original = random.choice(files)
    is_sample = original.stem == "one"
    path = folder / "samples" / original.name
    path.parent.mkdir()
    damage = random.choice((mutations.damage_bytes, mutations.damage_words))
    path.write_bytes(damage(original.read_bytes(), random))
    quantize = ["quantize", seed.model, "-o", "out.tflite", "--effort", "fast"]
    if original.stem == "labels":
        return ["compare", seed.model, seed.model, "--data", seed.data, "--labels", path]
    if original.suffix == ".json":
        return [*quantize, f"--{original.stem}", path, *["--data", seed.data] * (original.stem == "recipe")]
    if is_sample:
        return [*quantize, "--data", path.parent, *["--mean", 0, "--std", 60] * (original.suffix != ".bin")]
    return random.choice([[*quantize, "--data", path]] * 3 + [["inspect", "tensor", path]])


def run_case(number, options, seeds, files, root):
    random, folder = Random(f"{options.seed}/{number}"), root / f"case{number}"
    folder.mkdir()
    arguments = model_case(random, seeds, folder) if number % 4 else data_case(random, seeds[0], files, folder)
    arguments += ["--json"] * random.randrange(2)
    result = run_qtool(arguments, folder)
    if fault := fault_of(result, folder):
        log = run_qtool([*arguments, "--debug"], folder).log if result.status == 4 else ""
        places = re.findall(r'File ".*[/\\](qtool[/\\].*)", line (\d+)', log)
        message = result.log.partition("Error: ")[2].partition("\n")[0][:200]
        print(f"Case {number}: {fault}", *(":".join(place) for place in places[-1:]), message)
        print("  qtool", *arguments, flush=True)
        return "failed"
    shutil.rmtree(folder)
    return "native crash, reported as exit 3" if "native code crashed" in result.log else f"exit {result.status}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=lambda path: Path(path).resolve(), help="more models to damage")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    for module in pkgutil.walk_packages(qtool.__path__, "qtool."):
        if module.name != "qtool.__main__":
            importlib.import_module(module.name)
    importlib.import_module("rich.table")

    root = Path(tempfile.mkdtemp(prefix="qtool-fuzz-"))
    seeds = make_seeds(root, options.models)
    case = partial(run_case, options=options, seeds=seeds, files=make_data_files(root / "data", seeds[0]), root=root)
    with ProcessPoolExecutor(options.jobs, get_context("fork")) as pool:
        outcomes = Counter(pool.map(case, range(options.first, options.first + options.count), chunksize=10))
    print(f"{options.count} cases:", ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items())))
    if outcomes["failed"]:
        sys.exit(f"The failing cases are kept in {root}.")
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
