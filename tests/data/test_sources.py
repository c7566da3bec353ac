"""Data for one input of several, sound, and files that were once misread."""

import os
import struct
import wave

import numpy as np
import pytest
from PIL import Image

import qtool
from qtool import FileError
from qtool.data import DataOptions, open_data
from tests.support.builder import Builder
from tests.support.vision_models import save_photos

RAW = DataOptions(mean=0, std=1)


def taking(**shapes):
    b = Builder()
    return b.model(*(b.op("ABS", [b.input(shape, name=name)]) for name, shape in shapes.items()))


def values(model, data, options=None):
    (samples,) = open_data(model, data, options)
    return [np.concatenate(each) for each in zip(*samples, strict=True)]


@pytest.mark.parametrize("form", ["names", "indices", "dict"])
def test_each_input_can_have_its_own_data(tmp_path, form):
    photos = save_photos(tmp_path / "photos", ["1.png", "2.png"], (8, 8))
    (table := tmp_path / "ages.csv").write_text("age,height\n30,1.5\n40,1.75\n")
    np.save(scale := tmp_path / "scale.npy", [[2.0]])
    data = {
        "names": [f"facts={table}", f"scale={scale}", f"image={photos}"],
        "indices": [f"0={table}", f"1={photos}", f"2={scale}"],
        "dict": {"facts": np.array([[30, 1.5], [40, 1.75]]), "image": photos, "scale": scale},
    }

    facts, image, scales = values(taking(facts=(1, 2), image=(1, 8, 8, 3), scale=(1, 1)), data[form], RAW)

    assert (facts.tolist(), scales.tolist()) == ([[30, 1.5], [40, 1.75]], [[2], [2]])
    assert np.array_equal(image[1], Image.open(photos / "2.png"))


def test_inputs_that_do_not_pair_up_are_refused(tmp_path):
    model = taking(a=(1, 2), b=(1, 2))
    for name, count in (("a", 3), ("b", 4)):
        np.save(tmp_path / name, np.ones((count, 2)))

    with pytest.raises(FileError, match=r"nothing feeds input 'b'.*b=DATA"):
        open_data(model, f"a={tmp_path}/a.npy")
    with pytest.raises(FileError, match="3 for input 'a', 4 for input 'b'"):
        open_data(model, [f"a={tmp_path}/a.npy", f"b={tmp_path}/b.npy"])


@pytest.mark.parametrize("coding", [1, 2, 3, 4, "float"])
def test_a_wav_file_is_one_channel_in_minus_one_to_one(tmp_path, coding):
    sound, width = np.sin(np.arange(200) / 5) / 2, 4 if coding == "float" else coding
    stereo = np.stack([1.5 * sound, 0.5 * sound], 1)
    codes = (stereo * 2**31).astype("<i4").view(np.uint8).reshape(-1, 4)[:, 4 - width :] ^ (128 * (width == 1))
    with wave.open(str(path := tmp_path / "clip.WAV"), "wb") as file:
        file.setparams((2, width, 16000, 0, "NONE", ""))
        file.writeframes(stereo.astype("<f4").tobytes() if coding == "float" else codes.tobytes())
    if coding == "float":
        path.write_bytes(path.read_bytes()[:20] + struct.pack("<H", 3) + path.read_bytes()[22:])

    for data in (path, tmp_path):
        (read,) = values(taking(wave=(1, 256)), data)
        assert read[0] == pytest.approx(np.pad(sound, (0, 56)), abs=0.01 if width == 1 else 1e-4)
    with pytest.raises(FileError, match="not that of a waveform"):
        open_data(taking(spectrum=(1, 49, 10, 1)), path)


@pytest.mark.parametrize("stored", [np.float32([[0.25, -3], [0.5, 700]]), np.int32([[3, 70000], [-1, 200]])])
def test_a_tiff_of_measurements_keeps_its_values(tmp_path, stored):
    Image.fromarray(stored).save(tmp_path / "depth.tif")

    assert np.array_equal(values(taking(x=(1, 2, 2, 1)), tmp_path, RAW)[0][0, ..., 0], stored)


def test_avif_photos_are_read(tmp_path):
    Image.new("RGB", (8, 8), (200, 100, 50)).save(tmp_path / "a.avif")

    for data in (tmp_path, tmp_path / "a.avif"):
        assert values(taking(x=(1, 8, 8, 3)), data, RAW)[0][0, 0, 0] == pytest.approx([200, 100, 50], abs=4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b,c,label\n1,2,3,7\n,2,3,7\n", "line 3, value 1: the value is missing"),
        ("a,b,c,label\n,2,3,7\n1,2,3,7\n", "line 2, value 1: the value is missing"),
        ("a\tb\tc\tlabel\n1\t2\t3\t7\n\t2\t3\t7\n", "line 3, value 1: the value is missing"),
        ("a,b,label\n1,2,7\n", "without the column 'label' it has 2 values"),
        (",a,b\n0,1.5,2\n1,1.5,2\n", "without the column 'index' it has 2 values"),
    ],
)
def test_a_label_or_an_index_never_takes_the_place_of_a_feature(tmp_path, text, cause):
    (tmp_path / "d.csv").write_text(text)

    with pytest.raises(FileError, match=cause):
        values(taking(x=(1, 3)), tmp_path / "d.csv")


@pytest.mark.parametrize(
    "text", ["x,y,z\n1,2,3\n", "x,y,z,label\n1,2,3,7\n", "label,a,b,c\n,1,2,3\n", "a,b,c,y\n1,2,3,7\n"]
)
def test_a_column_is_a_feature_or_a_label_by_its_neighbours(tmp_path, text):
    (tmp_path / "d.csv").write_text(text)

    assert values(taking(x=(1, 3)), tmp_path / "d.csv")[0].tolist() == [[1, 2, 3]]


def test_names_in_latin_1_work_in_every_report(tmp_path, cli):
    folder = tmp_path / os.fsdecode(b"donn\xe9es")
    try:
        photos = save_photos(folder, [os.fsdecode(b"caf\xe9.png"), "b.png"], (8, 8))
    except OSError:
        pytest.skip("this file system takes only UTF-8 names")
    b = Builder()
    qtool.save(b.model(b.conv(b.input((1, 8, 8, 3)), 4)), model := folder / "m.tflite")
    (folder / "list.txt").write_bytes(b"caf\xe9.png\nb.png\n")
    documents = [word for kind in ("html", "markdown", "junit") for word in (f"--{kind}", folder / kind)]

    for data in (photos, folder / "list.txt"):
        flags = ("--data", data, "--mean", 0, "--std", 255)
        assert cli("quantize", model, *flags, "-o", folder / "q.tflite", "--effort", "fast").code == 0
        assert cli("compare", model, folder / "q.tflite", *flags, *documents).code == 0
    assert "donn" in (folder / "html").read_text("utf-8")
