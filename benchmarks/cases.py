"""The models to measure, and the other quantizers to measure beside.

A corpus folder holds one folder for each case. Beside it lie `judge.py`, which unpacks and scores a case without any
of qtool's code, and `run_peer.py`, which runs the other quantizers. Without a corpus, `samples/` is the only case.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

import qtool
from qtool.data import DataOptions, open_data

SAMPLES = Path(__file__).resolve().parents[1] / "samples"
QTOOL = Path(sys.executable).with_name("qtool")
LARGE_MODELS = Path(os.environ.get("LARGE_MODELS", Path.home() / ".cache" / "qtool-models"))
PEERS = {"litert": "LiteRT's quantizer", "aeq": "litert-quantizer", "tf": "TensorFlow"}


class Case(NamedTuple):
    name: str
    model: Path
    calibration: Path
    output: Path
    source: Path | None  # its folder in the corpus
    flags: tuple = ()  # that it needs with its data
    photos: Path | None = None  # the case's folder, if it is judged by its task on photos

    def quantize(self, *flags, data=True):
        calibration = ["--calibration", self.calibration] if data else []
        calibration += self.flags if data and self.photos else []
        return [QTOOL, "quantize", self.model, *calibration, "-o", self.output, *flags]

    def compare(self):
        """Of the latest output."""
        test = self.calibration.with_name("eval.npz") if self.source else SAMPLES / "digits_test.npy"
        data = [self.photos / "eval", *self.flags] if self.photos else [test]
        return [QTOOL, "compare", self.model, self.output, "--data", *data]

    def explore(self):
        return [QTOOL, "explore", self.model, "--calibration", self.calibration, *(self.flags if self.photos else ())]

    def score(self):
        """Of the latest output, on data that no quantizer has seen. None if it does not run."""
        if self.photos:
            return output_of([sys.executable, self.source / "judge_task.py", "score", self.photos, self.output])
        if self.source:
            return output_of([sys.executable, self.source.parents[1] / "judge.py", "score", self.source, self.output])
        report = output_of([*self.compare(), "--json"])
        return report and {"sqnr_db": report["sqnr_db"], "bytes": self.output.stat().st_size}


class Corpus:
    def __init__(self, folder, peer_python, scratch):
        self.folder, self.scratch = folder and folder.resolve(), Path(scratch)
        self._peer_python = peer_python

    def cases(self, *names):
        """Those that can be unpacked: the large models have to be built first."""
        if not self.folder:
            model, calibration = SAMPLES / "digits.tflite", SAMPLES / "digits_calibration.npy"
            return [Case("digits", model, calibration, self.scratch / "digits.int8.tflite", None)]
        return [case for name in names if (case := self.case(name))]

    def case(self, name):
        if not self.folder:
            return None
        places = (self.folder / name, *(self.folder.parent / kind / name for kind in ("traps", "keras")))
        source, folder = next(filter(Path.is_dir, places), places[0]), self.scratch / name
        unpack = [sys.executable, self.folder.parent / "judge.py", "unpack", source, folder]
        if not (folder / "calib.npz").exists() and subprocess.run(unpack, capture_output=True).returncode:
            print(f"Skipping {name}, which cannot be unpacked.", file=sys.stderr)
            return None
        flags = tuple(json.loads((source / "case.json").read_text()).get("flags", ()))
        return Case(name, folder / "model.tflite", folder / "calib.npz", folder / "quantized.tflite", source, flags)

    def vision_case(self, name):
        """One that the corpus's make_vision.py has laid out, with its photos."""
        photos = LARGE_MODELS / name
        if not (self.folder and (photos / "case.json").exists()):
            return None
        judges, output = self.folder.parent, self.scratch / f"{name}.tflite"
        flags = subprocess.check_output([sys.executable, judges / "judge_task.py", "flags", photos], text=True).split()
        return Case(name, photos / "model.tflite", photos / "calib", output, judges, tuple(flags), photos)

    def as_arrays(self, case):
        """A vision case with its photos as the arrays that every quantizer takes."""
        about = json.loads((case.photos / "case.json").read_text())
        options = DataOptions(**{key: about[key] for key in ("mean", "std", "resize")})
        (samples,) = open_data(qtool.load(case.model), case.calibration, options)
        np.savez(path := self.scratch / f"{case.name}.npz", np.concatenate([image for (image,) in samples]))
        return case._replace(calibration=path, flags=())

    def peer(self, peer, mode, case):
        """The command that runs it, or None if it is not at hand."""
        python = self._peer_python or (sys.executable if peer == "litert" else None)
        if not (self.folder and python):
            return None
        return [python, self.folder.parent / "run_peer.py", peer, mode, case.model, case.calibration, case.output]


def output_of(command):
    done = subprocess.run(command, capture_output=True, text=True)
    return json.loads(done.stdout) if done.returncode == 0 else None


def parse_arguments(description, parts):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("corpus", nargs="?", type=Path, help="the corpus folder; without it, samples/ is used")
    parser.add_argument(
        "--peer-python",
        default=os.environ.get("PEER_PYTHON"),
        help="a Python that has litert-quantizer and tensorflow-cpu (or set PEER_PYTHON)",
    )
    parser.add_argument("--only", action="append", choices=parts, help="run just this part")
    parser.add_argument("--json", type=Path, help="where to write the figures")
    arguments = parser.parse_args()
    if arguments.corpus and not arguments.corpus.is_dir():
        print(f"{arguments.corpus} is not there, so samples/ is used.", file=sys.stderr)
        arguments.corpus = None
    arguments.only = arguments.only or list(parts)
    return arguments


def print_table(title, rows):
    """As Markdown, ready for the docs."""
    if rows:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for row in rows:
            print(f"| {' | '.join(_cell(row.get(column, '')) for column in columns)} |", flush=True)


def _cell(value):
    if value is None:
        return "fails"
    return f"{value:.2f}" if isinstance(value, float) else f"{value:,}" if isinstance(value, int) else str(value)


def write_json(path, figures):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(figures, indent=2) + "\n")
    print(f"\nWrote {path}")
