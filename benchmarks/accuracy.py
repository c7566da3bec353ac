"""Prints qtool's accuracy beside that of the other quantizers: python -m benchmarks.accuracy [CORPUS]"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from benchmarks.cases import PEERS, Corpus, output_of, parse_arguments, print_table, write_json
from qtool.techniques import TECHNIQUES

INT4 = ("--weights", "int4")
DYNAMIC = ("--mode", "dynamic")
INTEGER = ("--prefer", "integer")
HARD_CASES = (
    ("minilm", DYNAMIC),
    ("minilm", (*DYNAMIC, *INT4, "--block-size", "32")),
    ("minilm", (*DYNAMIC, *INT4)),
    ("minilm", ()),
    ("minilm", INTEGER),
    ("resnet8", (*INT4, *INTEGER)),
    ("mobilenet_v1", ("--min-sqnr", "19", *INTEGER)),
    ("basic_pitch", ("--min-sqnr", "28", *INTEGER)),
)
ABLATED_MODELS = ("kws", "resnet8", "mobilenet_v1", "face_fp16")
ABLATIONS = {
    "gates": (("mobilenet_v3",), ("--target", "ethos-u", "--input-type", "float32", "--output-type", "float32")),
    "smoothing": (("minilm",), ("--mode", "int8")),
    "rotation": (("minilm",), DYNAMIC),
    "headroom": (("kws", "resnet8", "internal_state", "streaming_state"), INTEGER),
}
NOT_TASK_FIGURES = ("sqnr_db", "bytes", "latency", "float_ms", "left")
DETECT = ("--task", "detect", "--logits", "1")
VISION_CASES = (
    *((name, ()) for name in ("face_mesh", "mobilenet_v3", "dinov2", "yolov5n", "ssd", "face_full", "pose")),
    ("mobilenet_v3", ("--strict",)),
    ("face_full", DETECT),
    ("pose", ("--logits", "2")),
    ("mobilenet_v3", None),  # without data
    ("face_full", None),
)


def scored(case, command):
    """None if the tool fails, or its result does not run."""
    case.output.unlink(missing_ok=True)
    return case.score() if subprocess.run(command, capture_output=True).returncode == 0 else None


def sqnr(case, command):
    score = scored(case, command)
    return score and float(np.min(score["sqnr_db"]))


def latency_ratio(model, other):
    """The two take turns, so that a busy moment slows both."""
    interpreters = [Interpreter(model_content=content, num_threads=1) for content in (model, other)]
    times = np.zeros((200, 2))
    for interpreter in interpreters:
        interpreter.allocate_tensors()
    for row, column in np.ndindex(times.shape):
        start = time.perf_counter()
        interpreters[column].invoke()
        times[row, column] = time.perf_counter() - start
    return float(np.divide(*np.median(times, axis=0)))


def int8(corpus):
    for case in corpus.cases("kws", "resnet8", "resnet_large", "mobilenet_v1", "face_fp16"):
        row, files, widened = {"model": case.name}, {}, 0
        for peer, title in PEERS.items():
            if command := corpus.peer(peer, "int8", case):
                row[title] = sqnr(case, command)
        for effort in ("fast", "normal", "best"):
            widened += len(output_of(case.quantize("--effort", effort, *INTEGER, "--json"))["wide_operators"])
            row[effort], files[effort] = float(case.score()["sqnr_db"]), case.output.read_bytes()
        slowest = max(latency_ratio(files[effort], files["fast"]) for effort in ("normal", "best"))
        yield row | {"widened": widened, "latency against fast": slowest}


def hard(corpus):
    for name, flags in HARD_CASES:
        if case := corpus.case(name):
            start = time.perf_counter()
            report = output_of(case.quantize("--effort", "best", "--json", *flags))
            row = {"model": name, "flags": " ".join(flags), "seconds": round(time.perf_counter() - start)}
            score = case.score() if report else {}
            row |= {"dB": score.get("sqnr_db"), "top-1": score.get("top1", ""), "bytes": score.get("bytes", "")}
            steps = report["steps"] if report else ()
            row["widened"] = len(report["wide_operators"]) if report else ""
            yield row | {"latency of rotation": next((s["latency_ratio"] for s in steps if "latency_ratio" in s), "")}


def traps(corpus):
    if not corpus.folder:
        return
    for case in corpus.cases(*sorted(path.name for path in (corpus.folder.parent / "traps").iterdir())):
        about = json.loads((case.source / "case.json").read_text())
        row = {"trap": case.name, "needs": about["min_sqnr_db"]}
        for peer in ("litert", "aeq"):
            if command := corpus.peer(peer, "int8", case):
                row[PEERS[peer]] = sqnr(case, command)
        score = scored(case, case.quantize(*INTEGER, *case.flags))
        wide = {*score["float_ops"], *score["int16_ops"]}
        passes = score["sqnr_db"] >= about["min_sqnr_db"] and wide <= set(about["may_stay_wide"])
        yield row | {"qtool": score["sqnr_db"], "wide": " ".join(sorted(wide)), "passes": "yes" if passes else "no"}


def ablation(corpus):
    """What each technique gains, on the cases that it is meant for. A new one is tried on the int8 models."""
    whole = {}
    for technique in TECHNIQUES:
        names, flags = ABLATIONS.get(technique.name, (ABLATED_MODELS, INTEGER))
        flags, gains = ("--effort", technique.effort.name, *flags), {}
        for case in list(filter(None, map(corpus.vision_case, names))) or corpus.cases(*names):
            command = case.quantize(*flags, *(() if case.photos else case.flags))
            if (case.name, flags) not in whole:
                whole[case.name, flags] = sqnr(case, command)
            without = sqnr(case, [sys.executable, "-m", "benchmarks.without", technique.name, *command[1:]])
            gains[case.name] = whole[case.name, flags] - without
        listed = ", ".join(f"{name} {gain:+.1f}" for name, gain in gains.items())
        yield {"technique": technique.name, "effort": technique.effort.name, "gain in dB": listed}


def vision(corpus):
    """Each model's own figure, and its time over the float model's."""
    for name, flags in VISION_CASES:
        if case := corpus.vision_case(name):
            score = scored(case, case.quantize(*(flags or ()), data=flags is not None)) or {}
            figures = ", ".join(f"{key} {score[key]}" for key in score if key not in NOT_TASK_FIGURES)
            row = {"model": name, "flags": "no data" if flags is None else " ".join(flags)}
            yield row | {"latency": score.get("latency"), "figures": figures, "bytes": score.get("bytes")}


PARTS = {
    "int8": ("All int8, SQNR in dB", int8),
    "hard": ("Transformers, int4 and mixed precision, at effort best", hard),
    "traps": ("Known traps at default settings, SQNR in dB", traps),
    "vision": ("Vision models, by their tasks and their latency", vision),
    "ablation": ("What each technique gains, against all the others without it", ablation),
}


def main():
    arguments, figures = parse_arguments(__doc__, PARTS), {}
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Corpus(arguments.corpus, arguments.peer_python, scratch)
        for part in arguments.only:
            title, measure = PARTS[part]
            figures[part] = list(measure(corpus))
            print_table(title, figures[part])
    write_json(arguments.json or Path("build/accuracy.json"), figures)


if __name__ == "__main__":
    main()
