"""Runs a qtool command without one technique: python -m benchmarks.without TECHNIQUE quantize ..."""

import sys

from qtool.cli.main import run
from qtool.techniques import TECHNIQUES

if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    TECHNIQUES.remove(next(technique for technique in TECHNIQUES if technique.name == name))
    sys.exit(run(arguments))
