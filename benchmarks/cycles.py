"""Estimates the time of models on an Arm core: QEMU counts the instructions that run, and llvm-mca prices them.

It needs `make runtimes`, a C compiler and Debian's llvm-19. It knows no cache misses or mispredicted branches.
"""

import json
import pickle
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from tests.support import arm

# LLVM's model of each core, and its GHz in a Raspberry Pi. The Neoverse N1 is the Cortex-A76 made for servers.
CORES = {"cortex-a72": ("cortex-a72", 1.8), "cortex-a76": ("neoverse-n1", 2.4)}
_AARCH64 = ("-mattr=+v8.2a,+dotprod,+fullfp16",)
_REPEATS = 20
_RARE = 0.001  # a block with less than this share of a run's instructions counts as a cycle for each

# The first run prepares buffers, so the second is the one between the marks.
_GUEST = """
import os, pickle, sys
import numpy as np
from ai_edge_litert.interpreter import Interpreter

for content, sample in pickle.load(sys.stdin.buffer):
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    for port, values in zip(interpreter.get_input_details(), sample):
        interpreter.set_tensor(port["index"], np.frombuffer(values, port["dtype"]).reshape(port["shape"]))
    for _ in range(2):
        interpreter.invoke()
        os.getppid()
"""


def nanoseconds(core, jobs):
    """A job is a model's bytes, and an array for each of its inputs."""
    pipeline, gigahertz = CORES[core]
    runs = _blocks_of_runs(core, jobs)
    frequent = set()
    for run in runs:
        least = _RARE * sum(count * len(code) for code, count in run.items())
        frequent.update(code for code, count in run.items() if count * len(code) >= least)
    prices = _cycles(sorted(frequent), pipeline)
    return [sum(count * prices.get(code, len(code) / 4) for code, count in run.items()) / gigahertz for run in runs]


def _blocks_of_runs(core, jobs):
    with tempfile.TemporaryDirectory() as folder:
        plugin, log = Path(folder, "blocks.so"), Path(folder, "log")
        subprocess.run(
            ["cc", "-O2", "-shared", "-fPIC", "-o", plugin, Path(__file__).with_name("blocks.c")], check=True
        )
        given = pickle.dumps([(content, [values.tobytes() for values in sample]) for content, sample in jobs])
        arm.run_python(core, ["-c", _GUEST], given, ["-plugin", f"{plugin},log={log}"])
        lines = log.read_text().splitlines()[1::2]
    runs = [Counter() for _ in jobs]
    for run, line in zip(runs, lines, strict=True):
        for count, code in json.loads(line):
            run[bytes.fromhex(code)] += count
    return runs


def _cycles(codes, pipeline):
    """Only a block that branches to its own start waits for its last pass. Any other is bound by the core's units."""
    listing = _llvm("mc", "--disassemble", "-triple=aarch64", given=" ".join(map(hex, b"".join(codes))))
    # A call would be priced as a hundred cycles, though its callee is counted as well.
    listing = re.sub(r"(?m)^\t(blr?|br|ret|svc)\b.*", "\tb #4", listing)
    instructions = iter(re.findall(r"(?m)^\t(\w[^/\n]*)", listing))
    bodies = [[next(instructions).strip() for _ in code[::4]] for code in codes]
    regions = "".join("# LLVM-MCA-BEGIN\n" + "\n".join(body) + "\n# LLVM-MCA-END\n" for body in bodies)
    options = ("-all-views=0", "-summary-view", "-json", "-skip-unsupported-instructions=lack-sched")
    report = _llvm("mca", "-mtriple=aarch64", f"-mcpu={pipeline}", f"-iterations={_REPEATS}", *options, given=regions)
    prices = {}
    for code, body, region in zip(codes, bodies, json.loads(report)["CodeRegions"], strict=True):
        summary, is_loop = region["SummaryView"], body[-1].endswith(f"#{4 - len(code)}")
        prices[code] = summary["TotalCycles"] / _REPEATS if is_loop else summary["BlockRThroughput"]
    return prices


def _llvm(tool, *options, given):
    command = [f"llvm-{tool}-19", *_AARCH64, *options]
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout
