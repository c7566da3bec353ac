"""Every form of the same data gives the same samples, bit for bit."""

import numpy as np
import pytest

from tests.support.samples import noise, opened, stacks, taking

X = noise(12, 4, 5, 1)
OTHER = noise(12, 3)
MODEL, PAIR = taking((-1, 4, 5, 1)), taking((1, 4, 5, 1), (1, 3))

ARRAYS = {
    "plain": X,
    "float64": X.astype(np.float64),
    "big-endian": X.astype(">f4"),
    "fortran": np.asfortranarray(X),
    "batch axis": X[:, None],
    "no channel axis": X[..., 0],
    "flat": X.reshape(12, -1),
}
ROWS = [[repr(float(value)) for value in row] for row in X.reshape(12, -1)]
NAMES = [f"f{column}" for column in range(20)]


def table(rows, separator=",", ending="\n"):
    return "".join(separator.join(row) + ending for row in rows)


TABLES = {
    "plain": table(ROWS),
    "windows": "\ufeff" + table(ROWS, ending="\r\n"),
    "classic mac": table(ROWS, ending="\r"),
    "semicolons": "sep=;\n" + table(ROWS, ";"),
    "decimal commas": table(ROWS, ";").replace(".", ","),
    "quoted decimal commas": table([[f'"{cell.replace(".", ",")}"' for cell in row] for row in ROWS]),
    "tabs": table(ROWS, "\t"),
    "spaces": "# saved by numpy\n" + table(ROWS, "  "),
    "padded": table(ROWS, ", ", ",\n"),
    "title and header": "Calibration set, run 3\n2026-01-05 10:00\n\n" + table([NAMES, *ROWS]),
    "empty rows": table(ROWS, ending="\n\n,,,\n"),
    "typeset minus": table(ROWS).replace("-", "\u2212"),
    "pandas": table([map(str, range(20)), *ROWS]),
    "pandas with index": table([["", *map(str, range(20))], *([str(i), *row] for i, row in enumerate(ROWS))]),
    "label column": table([[*NAMES, "Label"], *([*row, "7"] for row in ROWS)]),
    "notes column": table([[*NAMES, "notes"], *([*row, "checked"] for row in ROWS)]),
    "pandas with labels": table([[*map(str, range(20)), "y"], *([*row, "7"] for row in ROWS)]),
    "name column": table([["file", *NAMES], *(["a.wav", *row] for row in ROWS)]),
}


def assert_same(data, model=MODEL, expected=(X,)):
    samples = opened(model, data)
    assert samples.digest() == opened(model, list(expected)).digest()
    assert all(array.flags.c_contiguous and array.flags.aligned for array in samples[5])
    for found, wanted in zip(stacks(model, data), expected, strict=True):
        np.testing.assert_array_equal(found, wanted[:, None], strict=True)


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_array_files(tmp_path, array, save):
    path = tmp_path / ("данные set.NPY" if save is np.save else "データ a=b.NPZ")
    with path.open("wb") as file:
        save(file, array)
    assert_same(str(path))


@pytest.mark.parametrize("text", TABLES.values(), ids=TABLES)
def test_tables(tmp_path, text):
    (tmp_path / "data.CSV").write_bytes(text.encode())
    assert_same(tmp_path / "data.CSV")


def write_files(folder, extension):
    folder.mkdir()
    for index, sample in enumerate(X):
        with (folder / f"{'sS'[index % 2]}ample {index}.{extension}").open("wb") as file:
            {"npy": np.save, "npz": np.savez_compressed, "bin": lambda f, a: a.tofile(f)}[extension.lower()](
                file, sample
            )
    return [f"{folder.name}/{'sS'[index % 2]}ample {index}.{extension}" for index in range(len(X))]


@pytest.mark.parametrize("extension", ["npy", "NPZ", "bin"])
def test_folders_are_in_natural_order_without_their_clutter(tmp_path, extension):
    write_files(tmp_path / "set", extension)
    for clutter in (".DS_Store", f"._sample 0.{extension}", "Thumbs.db"):
        (tmp_path / "set" / clutter).write_bytes(b"\0\1")
    assert_same(tmp_path / "set")
    assert opened(MODEL, tmp_path / "set").warnings == []


@pytest.mark.parametrize(
    "spell",
    [
        "\n".join,
        lambda names: "\ufeffFiles to use\r\n\r\n" + "\r\n".join(names).replace("/", "\\"),
        lambda names: "path;label\n" + "".join(f"{name};3\n;\n" for name in names),
        lambda names: "".join(f'"{name}"\n' for name in names),
        lambda names: "".join(f"{name} 3\n" for name in names),
    ],
)
def test_file_lists(tmp_path, spell):
    (tmp_path / "list.txt").write_bytes(spell(write_files(tmp_path / "set", "npy")).encode())
    assert_same(tmp_path / "list.txt")


@pytest.mark.parametrize(
    "data", [X, [X], list(X), {"x0": X}, {"serve": X}, [[x[None]] for x in X], [X[:5], X[5:]], lambda: iter(X.tolist())]
)
def test_python_values(data):
    assert_same(data, taking((1, 4, 5, 1)))


def test_a_generator_may_reuse_its_buffer_and_never_end():
    def forever():
        buffer = np.empty_like(X[0])
        while True:
            for sample in X:
                buffer[...] = sample
                yield {"t0": buffer}

    np.testing.assert_array_equal(stacks(MODEL, forever(), samples=12)[0][:, 0], X)


@pytest.mark.parametrize("keys", [("x0", "x1"), ("t0", "x1"), ("arr_0", "arr_1")])
def test_archive_keys_pick_the_inputs(tmp_path, keys):
    np.savez(tmp_path / "d.npz", **{keys[1]: OTHER, keys[0]: X})
    assert_same(tmp_path / "d.npz", PAIR, (X, OTHER))


def test_numbered_keys_serve_a_model_with_other_names(tmp_path):
    model = PAIR.copy()
    model.signatures = []
    np.savez(tmp_path / "d.npz", out0=X, x1=OTHER, x0=X)
    assert_same(tmp_path / "d.npz", model, (X, OTHER))


def test_labels_beside_the_samples_are_passed_over(tmp_path):
    np.savez(tmp_path / "d.npz", labels=np.arange(12), images=X)
    assert_same(tmp_path / "d.npz")


def test_several_inputs_lie_side_by_side_in_text_and_raw_files(tmp_path):
    joined = np.hstack([X.reshape(12, -1), OTHER])
    np.savetxt(tmp_path / "d.txt", joined)
    joined.tofile(tmp_path / "d.bin")
    for index in range(12):
        X[index].tofile(tmp_path / f"a{index}.bin")
        np.save(tmp_path / f"b{index}.npy", OTHER[index])
    (tmp_path / "list.txt").write_text("".join(f"a{index}.bin b{index}.npy\n" for index in range(12)))
    for name in ("d.txt", "d.bin", "list.txt"):
        assert_same(tmp_path / name, PAIR, (X, OTHER))


@pytest.mark.parametrize("raw", [False, True])
def test_hdf5_as_one_lays_it_out(tmp_path, raw):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "d.h5", "w") as file:
        for index, sample in enumerate(zip(X, OTHER, strict=True)):
            for position, array in enumerate(sample):
                file[f"value/{index}/{position}"] = array.reshape(-1).view(np.uint8) if raw else array[None]
        if raw:
            file["value"].attrs["rawData"] = "1"
    assert_same(tmp_path / "d.h5", PAIR, (X, OTHER))


def test_several_files_are_chained(tmp_path):
    np.save(tmp_path / "a.npy", X[:11])
    np.save(tmp_path / "b.npy", X[11])
    paths = [tmp_path / "a.npy", f"serve={tmp_path / 'b.npy'}"]
    assert_same(paths)
    assert opened(MODEL, paths).name(11) == f"{tmp_path / 'b.npy'}, sample 0"
