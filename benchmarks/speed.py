"""Prints qtool's speed and memory as ratios taken in one run: python -m benchmarks.speed [CORPUS]"""

import platform
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import kernels, scaling
from benchmarks.cases import PEERS, QTOOL, Corpus, parse_arguments, print_table, write_json
from benchmarks.processes import megabytes, seconds, usage
from qtool.kernels import active, usable_cores

EFFORTS = ("fast", "normal")
TIMM, OTHER_VISION = ("timm_mobilenet_v3", "timm_efficientnet"), ("face_mesh", "mobilenet_v3", "yolov5n", "yolo11n")
VISION = TIMM + OTHER_VISION


def static(corpus):
    small = corpus.cases("kws", "resnet8", "resnet_large", "mobilenet_v1")
    return side_by_side(corpus, [*small, *_as_arrays(corpus, TIMM)])


def others(corpus):
    return side_by_side(corpus, [*corpus.cases("minilm"), *_as_arrays(corpus, OTHER_VISION)])


def _as_arrays(corpus, names):
    return map(corpus.as_arrays, filter(None, map(corpus.vision_case, names)))


def each_command(corpus):
    """One run each. The peers take arrays, so they are spared the decoding of photos."""
    for case in list(filter(None, map(corpus.vision_case, VISION))) or corpus.cases("resnet8"):
        runs = {"quantize": case.quantize(), "compare": case.compare(), "explore": case.explore()}
        arrays = corpus.as_arrays(case) if case.photos else case
        runs |= {title: command for peer, title in PEERS.items() if (command := corpus.peer(peer, "int8", arrays))}
        rows = {name: _usage(command) for name, command in runs.items()}
        yardstick = rows["quantize"]["seconds"]
        for name, row in rows.items():
            ratio = yardstick and row["seconds"] and row["seconds"] / yardstick
            yield {"model": case.name, "command": name, **row, "times quantize": ratio}


def _usage(command):
    try:
        clock, cpu, resident, _ = usage(command)
    except subprocess.CalledProcessError:
        return {"seconds": None}
    return {"seconds": clock, "CPU seconds": cpu, "resident MB": resident >> 20}


def side_by_side(corpus, cases):
    ratios = {effort: [] for effort in EFFORTS}
    for case in cases:
        peers = {title: command for peer, title in PEERS.items() if (command := corpus.peer(peer, "int8", case))}
        commands = {effort: case.quantize("--effort", effort) for effort in EFFORTS} | peers
        times = dict(zip(commands, seconds(commands.values()), strict=True))
        row = {title: times[title] for title in peers}
        fastest = min(filter(None, row.values()), default=None)
        for effort in EFFORTS:
            row[effort] = times[effort]
            if fastest:
                ratios[effort].append(fastest / row[effort])
                row[f"{effort}, times as fast"] = ratios[effort][-1]
        yield {"model": case.name, **row}
    if all(ratios.values()):
        means = {f"{effort}, times as fast": statistics.geometric_mean(ratios[effort]) for effort in EFFORTS}
        yield {"model": "geometric mean", **means}


def dynamic(corpus):
    for case in corpus.cases("distilgpt2"):
        commands = {
            PEERS["aeq"]: corpus.peer("aeq", "dynamic", case),
            "qtool": case.quantize("--effort", "fast", data=False),
        }
        commands = {tool: command for tool, command in commands.items() if command}
        rows = [
            {"tool": tool, "seconds": time, "resident MB": megabytes(commands[tool])}
            for tool, time in zip(commands, seconds(commands.values()), strict=True)
        ]
        yield from rows
        if len(rows) == 2 and rows[0]["seconds"]:
            yield {"tool": "ratio", **{key: rows[0][key] / rows[1][key] for key in ("seconds", "resident MB")}}


def start_up(corpus):
    pairs = {"--help against importing click": ([QTOOL, "--help"], [sys.executable, "-c", "import click"])}
    if len(cases := corpus.cases("distilgpt2", "kws")) == 2:
        pairs["inspect, distilgpt2 against kws"] = tuple([QTOOL, "inspect", case.model] for case in cases)
    for name, commands in pairs.items():
        ours, yardstick = seconds(commands, 9)
        yield {"command": name, "milliseconds": 1000 * ours, "ratio": ours / yardstick}


PARTS = {
    "static": ("Convolutional classifiers with data, in seconds", static),
    "others": ("Other models with data, in seconds", others),
    "commands": ("Each command, with its peak memory", each_command),
    "dynamic": ("Dynamic range, without data", dynamic),
    "start-up": ("Start-up", start_up),
    "growth": ("Growth, as ratios", scaling.growth),
    "large": ("A generated model through dynamic range", scaling.large_model),
}


def processor():
    details = Path("/proc/cpuinfo")
    lines = details.read_text().splitlines() if details.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {usable_cores()} cores, {active()} kernels"


def main():
    arguments, figures = parse_arguments(__doc__, [*PARTS, "kernels"]), {"processor": processor()}
    print(figures["processor"])
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Corpus(arguments.corpus, arguments.peer_python, scratch)
        for part in (part for part in arguments.only if part in PARTS):
            title, measure = PARTS[part]
            figures[part] = list(measure(corpus))
            print_table(title, figures[part])
    if "kernels" in arguments.only:
        figures["kernels"] = kernels.measure()
        print("\n### Kernels\n")
        kernels.show(figures["kernels"])
    write_json(arguments.json or Path("build/speed.json"), figures)


if __name__ == "__main__":
    main()
