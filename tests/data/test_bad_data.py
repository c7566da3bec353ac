"""Data that cannot be used gets an error that names the file and the cause."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image

from qtool.data import arrays
from qtool.errors import FileError, QtoolError
from tests.support.samples import noise, opened, taking

MODEL = taking((1, 2, 3))
GOOD = noise(12, 2, 3)


def saved(save, *values, **named):
    save(buffer := io.BytesIO(), *values, **named)
    return buffer.getvalue()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("This was unpickled.",)


CASES = [
    ("d.npy", b"", "empty"),
    ("d.npy", saved(np.save, GOOD)[:-5], "cut off: shape"),
    ("d.npy", saved(np.save, GOOD)[:30], "damaged or cut off"),
    ("d.npz", saved(np.savez, GOOD)[:-30], "damaged or cut off"),
    ("d.npy", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ("d.bin", b"<!DOCTYPE html><html>", "web page"),
    ("d.npy", b"1,2,3", "not a NumPy file"),
    ("d.pkl", pickle.dumps(Trap()), "pickle"),
    ("d.npy", saved(np.save, np.array([Trap()])), "never unpickles"),
    ("d.npz", saved(np.savez, np.array([Trap()])), "never unpickles"),
    ("d.npy", saved(np.save, np.array(["a"])), "not numbers"),
    ("d.npy", saved(np.save, GOOD[:0]), "no samples"),
    ("d.npy", saved(np.save, noise(12, 5)), r"shape \[12, 5\], but input 'x0' takes \[1, 2, 3\]"),
    ("d.npy", saved(np.save, noise(12, 3, 2)), "transpose"),
    ("d.npy", saved(np.save, np.where(np.arange(12)[:, None, None] == 7, np.nan, GOOD)), "sample 7: holds NaN"),
    ("d.npy", saved(np.save, np.full_like(GOOD, -np.inf)), "sample 0: holds infinity"),
    ("d.npz", saved(np.savez, a=GOOD, b=GOOD), "holds 'a', 'b', but the model takes 'x0'"),
    ("d.bin", bytes(25), "has 25 bytes, but the model takes 24 bytes"),
    ("d.csv", b"# a,b\n", "no samples"),
    ("d.csv", b"1,2,3,4,5,6\n1,2,3\n", "line 2 has 3 values"),
    ("d.csv", b"1,2,3,4,5,6\n\n1,2,,4,5,6\n", "line 3, value 3: the value is missing"),
    ("d.csv", b"1,2,x,4,5,6\n1,2,3,4,5,6\n", "line 1, value 3: 'x' is not a number"),
    ("d.csv", b"NA,2,3,4,5,6\n1,2,3,4,5,6\n", "line 1, value 1: 'NA' is not a number"),
    ("d.csv", b"1;2;3;4;5;6\n1,234;2;3;4;5;6\n", "line 2: the comma in '1,234' could mark decimals or thousands"),
    ("d.csv", b"1,2,3,4,5,6\n1,2,nan,4,5,6\n", "line 2: holds NaN"),
    ("d.csv", "1,2,3,4,5,6\n".encode("utf-16"), "save it as UTF-8"),
    ("d.txt", b"gone.npy\n", "line 1: 'gone.npy' names no"),
]


@pytest.mark.parametrize(("name", "content", "cause"), CASES, ids=[case[2] for case in CASES])
def test_refusals(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FileError, match=cause) as refusal:
        list(opened(MODEL, tmp_path / name))
    assert str(tmp_path / name) in str(refusal.value)


def test_folders_that_are_missing_empty_or_mixed(tmp_path):
    with pytest.raises(FileError, match="cannot be read"):
        opened(MODEL, tmp_path / "gone")
    with pytest.raises(FileError, match="is a pattern"):
        opened(MODEL, tmp_path / "*.npy")
    (tmp_path / "notes.md").write_text("hello")
    with pytest.raises(FileError, match=r"holds no .* \(it has notes.md\)"):
        opened(MODEL, tmp_path)
    np.save(tmp_path / "a.npy", GOOD[0])
    assert "skipped 1 of 2 files" in opened(MODEL, tmp_path).warnings[0]
    GOOD[0].tofile(tmp_path / "b.bin")
    with pytest.raises(FileError, match=r"mixes kinds of file, such as a.npy and b.bin"):
        opened(MODEL, tmp_path)


def test_inputs_must_have_as_many_samples():
    with pytest.raises(FileError, match="different numbers of samples: 12, 11"):
        opened(taking((1, 2, 3), (1, 2, 3)), [GOOD, GOOD[1:]])


def test_an_archive_that_would_expand_too_far_is_refused_unread(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("arr_0.npy", saved(np.save, GOOD))
        archive.infolist()[0].file_size = arrays.SMALL_BYTES + 1
    with pytest.raises(FileError, match="would expand"):
        opened(MODEL, tmp_path / "d.npz")


@pytest.mark.filterwarnings("ignore")  # NumPy and Pillow remark on some damage before they refuse it
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.npy", saved(np.save, GOOD)),
        ("d.npz", saved(np.savez, GOOD)),
        ("d.npz", saved(np.savez_compressed, GOOD)),
        ("d.csv", b"a,b,c,d,e,f\n" + saved(np.savetxt, GOOD.reshape(12, 6), fmt="%.2f", delimiter=",")),
        ("d.png", saved(Image.new("P", (9, 9)).save, "PNG")),
    ],
    ids=["npy", "npz", "compressed", "csv", "png"],
)
def test_mutated_files_are_read_or_refused(tmp_path, name, content):
    random, refused = np.random.default_rng(0), 0
    for attempt in range(200):
        mutated = np.frombuffer(content, np.uint8).copy()
        mutated[random.integers(len(content), size=2)] = random.integers(256, size=2)
        (path := tmp_path / f"{attempt}{name}").write_bytes(mutated[: None if attempt % 9 else attempt])
        try:
            assert all(np.isfinite(x).all() and x.shape == (1, 2, 3) for (x,) in opened(MODEL, path, std=1))
        except QtoolError:
            refused += 1
    assert refused > 20
