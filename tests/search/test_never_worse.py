"""More data, more effort or more bytes never give a worse model, on generated graphs and on samples it has not seen.

All results within the default's margin count as equal, and so do those within the noise of a few dozen samples.
"""

import pytest

import qtool
from qtool.search.constraints import MARGIN_DB
from qtool.targets.xnnpack import XNNPACK
from tests.fuzz.graph_maker import make_case
from tests.fuzz.graphs import outputs_of
from tests.support import litert

SEEDS = (1, 6, 9, 16)  # where `fast` misses the margin; `python -m tests.fuzz.graphs` tries efforts on many more
NOISE_DB = 3


class Results:
    def __init__(self, seed, folder):
        self.case, self.original, self.path = make_case(seed), folder / "float.tflite", folder / "result.tflite"
        qtool.save(self.case.model, self.original)
        self.expected = outputs_of(self.original, self.case.fresh, "xnnpack")

    def sqnr(self, calibrated=True, **options):
        data = self.case.calibration if calibrated else None
        qtool.quantize(self.original, data, output=self.path, threads=1, allow_broken=True, **options)
        return self.sqnr_of(self.path)

    def sqnr_of(self, path):
        return min(litert.sqnr(self.expected, outputs_of(path, self.case.fresh, "xnnpack")), MARGIN_DB)


@pytest.fixture(params=SEEDS)
def results(request, tmp_path):
    return Results(request.param, tmp_path)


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
        return results.sqnr_of(path), tmp_path.joinpath(path).stat().st_size, time

    report = qtool.explore(results.original, results.case.calibration, output=tmp_path / "forms", threads=1)
    (sqnr, size, time), *others = (merits(candidate["path"]) for candidate in report["candidates"])
    assert others
    assert not [each for each in others if each[0] > sqnr + NOISE_DB and each[1] <= size and each[2] <= time]
