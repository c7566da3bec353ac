"""Models that return a picture: upscalers, denoisers, style transfer, depth."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from qtool.evaluation.metric import Outputs
from qtool.evaluation.sqnr import energies, rounded_decibels
from qtool.evaluation.tasks.task import Answer, Figure, Task


class Picture(Task):
    """The PSNR of the largest output."""

    figures: ClassVar = {"psnr": Figure("dB", poor=30)}

    def choose_outputs(self) -> Sequence[int]:
        self._position = max(self.answers, key=lambda position: self.graph.outputs[position].size)
        return [self._position]

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> tuple[float, int, float, float]:
        wanted, got = (
            self.postprocessing.read(self._position, outputs[self._position]) for outputs in (reference, actual)
        )
        finite = np.nan_to_num(wanted, posinf=0, neginf=0)
        return energies(wanted, got)[1], wanted.size, float(finite.min()), float(finite.max())

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        noises, sizes, lows, highs = zip(*records, strict=True)
        return {"psnr": rounded_decibels(_peak(min(lows), max(highs)) ** 2 * sum(sizes), sum(noises))}

    def estimate_loss(self, records: Sequence[Any]) -> float:
        """The rms error as a share of the peak. A photo varies by about a quarter of that, so there all is lost."""
        error = super().estimate_loss(records)
        return max(error, (4 * error) ** 2)

    def change(self, reference: Outputs, actual: Outputs) -> float:
        return self.measure(reference, actual, None)[0]

    def answer(self, outputs: Outputs, reference: Outputs) -> Answer:
        values, exact = (
            self.postprocessing.read(self._position, each[self._position]) for each in (outputs, reference)
        )
        return Answer(picture=(values - exact.min()) / (float(exact.max()) - float(exact.min()) or 1))


def _peak(low: float, high: float) -> float:
    """The width of the usual range that the float values roughly fill, or else their own."""
    for bottom, top in ((0, 1), (-1, 1), (0, 255)):
        width = top - bottom
        if bottom - width / 4 <= low and high <= top + width / 4 and high - low >= width / 4:
            return width
    return high - low
