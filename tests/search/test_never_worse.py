"""More data, more effort or more bytes never give a worse model, on samples that it has not seen.

All results within the default's margin count as equal, and so do those within the noise of a few dozen samples.
"""

import runpy

import pytest

import qtool
from qtool.search.constraints import MARGIN_DB
from qtool.targets.xnnpack import XNNPACK
from tests.fuzz.graph_maker import make_case
from tests.fuzz.graphs import outputs_of
from tests.support import litert

# The first ten, and one more where `fast` misses the margin. About one graph in thirty fails on a fresh sample that
# lies far beyond the calibrated ranges.
SEEDS = (*range(10), 16)
CORPUS = ("kws", "mnist_lstm", "mobilenet_v1")  # the quickest to judge
NOISE_DB = 3


class Results:
    def __init__(self, folder, calibration, judge):
        self.original, self.path = folder / "model.tflite", folder / "result.tflite"
        self.calibration, self._judge = calibration, judge

    def sqnr(self, calibrated=True, **options):
        data = self.calibration if calibrated else None
        qtool.quantize(self.original, data, output=self.path, threads=1, allow_broken=True, **options)
        return self.sqnr_of(self.path)

    def sqnr_of(self, path):
        return min(self._judge(path), MARGIN_DB)


@pytest.fixture(params=[*SEEDS, *CORPUS])
def results(request, tmp_path):
    if request.param in CORPUS:
        shared = request.getfixturevalue("shared")
        judge, folder = runpy.run_path(str(shared / "judge.py")), shared / "corpus" / request.param
        judge["unpack"](folder, tmp_path)
        return Results(tmp_path, tmp_path / "calib.npz", lambda path: judge["score"](folder, path)["sqnr_db"])
    case = make_case(request.param)
    qtool.save(case.model, tmp_path / "model.tflite")
    expected = outputs_of(tmp_path / "model.tflite", case.fresh, "xnnpack")
    return Results(tmp_path, case.calibration, lambda p: litert.sqnr(expected, outputs_of(p, case.fresh, "xnnpack")))


def test_data_and_effort(results):
    fast, normal, best = (results.sqnr(effort=effort) for effort in ("fast", "normal", "best"))
    assert normal >= max(fast, results.sqnr(calibrated=False)) - NOISE_DB
    assert best >= normal - NOISE_DB


def test_bytes(results):
    results.sqnr(weights="int4", mode="int8", effort="fast")
    least = results.path.stat().st_size
    figures = []
    for limit in (int(share * least) for share in (1.15, 1.5)):
        figures.append(results.sqnr(max_bytes=limit))
        assert results.path.stat().st_size <= limit
        assert figures[-1] >= max(figures) - NOISE_DB


def test_no_form_beats_the_default_in_size_time_and_error_at_once(results, tmp_path):
    def merits(path):
        time = sum(map(XNNPACK.total, qtool.load(path).graphs))
        return results.sqnr_of(path), path.stat().st_size, time

    report = qtool.explore(results.original, results.calibration, output=tmp_path / "forms", threads=1)
    (sqnr, size, time), *others = (merits(tmp_path / candidate["path"]) for candidate in report["candidates"])
    assert others
    assert not [each for each in others if each[0] > sqnr + NOISE_DB and each[1] <= size and each[2] <= time]
