import struct

import flatbuffers
import numpy as np
import pytest
import soundfile

from qtool.errors import FileError
from tests.support.samples import opened, stacks, taking


def tone(rate, seconds=0.1):
    return np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate) / 2


def with_rate(model, rate):
    builder = flatbuffers.Builder()

    def table(slot, value, prepend=builder.PrependUOffsetTRelativeSlot, kind=0):
        builder.StartObject(4)
        prepend(slot, value, 0)
        builder.PrependUint8Slot(0, kind, 0)
        return builder.EndObject()

    def listed(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    tensor = table(3, table(1, table(0, rate, builder.PrependUint32Slot), kind=4))
    builder.Finish(table(3, listed(table(2, listed(tensor)))), b"M001")
    model.metadata["TFLITE_METADATA"] = bytes(builder.Output())
    return model


def test_clips_are_resampled_to_the_rate_of_the_metadata_or_the_flag(tmp_path):
    for rate in (8000, 22050, 48000):
        soundfile.write(tmp_path / f"{rate}.wav", tone(rate), rate, format="WAVEX", subtype="PCM_24")

    with pytest.raises(FileError, match=r"48,000 Hz.*--sample-rate"):
        opened(taking((1, 2205)), tmp_path)
    for model, flags in ((with_rate(taking((1, 2205)), 22050), {}), (taking((1, 2205)), {"sample_rate": 22050})):
        assert np.abs(stacks(model, tmp_path, **flags)[0] - tone(22050))[..., 50:-50].max() < 0.002


def test_an_unusual_rate_is_believed_only_of_clips_that_have_the_length_of_the_input(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(8000), 8000)

    assert opened(taking((1, 800)), tmp_path)[0][0][0] == pytest.approx(tone(8000), abs=1e-4)
    with pytest.raises(FileError, match="8,000 Hz, and the model does not say"):
        opened(taking((1, 1600)), tmp_path)


def test_24_bits_in_four_bytes_are_refused_where_the_header_does_not_say_which(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", tone(16000), 16000, subtype="PCM_32")
    path.write_bytes(path.read_bytes()[:34] + struct.pack("<H", 24) + path.read_bytes()[36:])

    with pytest.raises(FileError, match="how its bits are laid out"):
        opened(taking((1, 1600)), path)
