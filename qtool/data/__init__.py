"""Calibration and evaluation data as samples, streamed; and the other files of numbers that users give."""

from qtool.data.arrays import read_array
from qtool.data.numbers import parse_numbers
from qtool.data.opening import open_data
from qtool.data.options import DataOptions
from qtool.data.samples import SampleSet
from qtool.data.text import read_text

__all__ = ["DataOptions", "SampleSet", "open_data", "parse_numbers", "read_array", "read_text"]
