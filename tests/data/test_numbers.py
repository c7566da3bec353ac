"""Typed and pasted numbers, array files and labels."""

import numpy as np
import pytest

from qtool.data import labels, parse_numbers, read_array
from qtool.errors import FileError
from tests.support.samples import noise, opened, taking


def read_labels(path, count):
    model = taking((1, 4))
    return labels.read_labels(path, [opened(model, noise(count, 4))], model, 3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 -2 +3", [1, -2, 3]),
        ("1, 2 3,", [1, 2, 3]),
        ("0x7f -0X80 010", [127, -128, 10]),
        ("1 2.5 1e3 .5f 0x1p-2 inf", [1, 2.5, 1000, 0.5, 0.25, np.inf]),
        ("9007199254740993", [9007199254740993]),
        ("Accumulators of layer 3\r\nvalue\r\n1\r\n\r\n2\r\n", [1, 2]),
        ("a;b\n1,5;2\n3;4\n", [[1.5, 2], [3, 4]]),
        ("1,\t2,\n3,\t4", [1, 2, 3, 4]),
        ("#include <stdint.h>\nconst int32_t a[4] = { // first\n 1, -2L,\n /* 9, */ 3u, 4,\n};\n", [1, -2, 3, 4]),
        ("unsigned char a[] = {0xff, 0x01};\nunsigned int a_len = 2;", [255, 1]),
        ("static const int8_t a[2][2] = {{0xff, 1}, {0x80, 0x7f}};", [[-1, 1], [-128, 127]]),
        ("array([[1, 2],\n [3, 4]], dtype=int8)", [[1, 2], [3, 4]]),
        ("1.250;0.5;3", [1.25, 0.5, 3]),
        ("[ 1. -2.]", [1.0, -2.0]),
    ],
)
def test_parsing(text, expected):
    np.testing.assert_array_equal(parse_numbers(text, "values"), np.array(expected), strict=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no numbers"),
        ("abc", "'abc' is not a number"),
        ("1 2\n3 four", "line 2, value 2: 'four'"),
        ("1.2.3\n4", r"'1\.2\.3' is not a number"),
        ("1,,2", "missing"),
        (",2\n3,4", "line 1: the first value is missing"),
        ("n/a,2\n3,4", "'n/a' is not a number"),
        ("1\n#DIV/0!\n3", "'#DIV/0!' is not a number"),
        ("1 200;5\n3;4", "'1 200' is not a number"),
        ("1.200;5\n3;4", "decimals or thousands"),
        ("1,000;2,500", "decimals or thousands"),
        ("1,5;2.500", r"point in '2\.500' could mark"),
        ("int a[] = {1, 2", "cut off"),
        ("int a[] = {1}; int b[] = {2};", "more than one array"),
        ("[1, 2, ..., 9]", r"'\.\.\.' is not a number"),
        ("1" * 30, "64 bits"),
    ],
)
def test_refusals(text, cause):
    with pytest.raises(FileError, match=f"^values: .*{cause}"):
        parse_numbers(text, "values")


@pytest.mark.parametrize("text", ["Title,,\n,,\n1,2,3\n4,5,6\n", "sep=,\n1,2,3\n4,5,6", "1,2,3\n,,\n4,5,6\n"])
def test_headings_and_empty_rows_that_end_in_a_comma_keep_the_shape(text):
    assert parse_numbers(text, "values").tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_faulty_first_label_does_not_shift_the_others(tmp_path):
    (path := tmp_path / "labels.csv").write_text("name,label\na.png,n/a\nb.png,1\nc.png,2\n")
    with pytest.raises(FileError, match="'n/a' is not a class index"):
        read_labels(path, 3)


def test_labels_beside_the_samples_in_an_archive(tmp_path):
    np.savez(tmp_path / "test.npz", x=np.zeros((3, 8)), y=np.array([2, 0, 1], ">i4"))
    assert read_labels(tmp_path / "test.npz", 3).tolist() == [2, 0, 1]


def test_array_files_keep_their_type(tmp_path):
    values = np.arange(6, dtype=np.int16).reshape(2, 3)
    np.save(tmp_path / "a.npy", np.asfortranarray(values.astype(">i2")))
    np.savez(tmp_path / "a.npz", values)
    np.save(tmp_path / "scalar.npy", np.float32(2))
    values.tofile(tmp_path / "a.bin")
    for name in ("a.npy", "a.npz"):
        np.testing.assert_array_equal(read_array(tmp_path / name), values, strict=True)
    assert read_array(tmp_path / "scalar.npy").tolist() == 2
    assert read_array(tmp_path / "a.bin", "int16").tolist() == list(range(6))
    with pytest.raises(FileError, match="type is not known"):
        read_array(tmp_path / "a.bin")


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1\n",
        "\ufeffTest set 2\r\nlabel\r\n\r\n2\r\n0\r\n1",
        "2;0;1",
        "2.000e+00\n0.0\n1.0\n",
        "file,class\na.png,2\nb.png,0\nc.png,1\n",
        "a.png 2\nb.png 0\nc.png 1\n",
        "Label\tname\n2\tcat\n0\tdog\n1\towl\n",
        ",0\n0,2\n1,0\n2,1\n",
        "0,0,1\n1,0,0\n0,1,0\n",
    ],
)
def test_labels_as_text(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.txt", 3).tolist() == [2, 0, 1]


@pytest.mark.parametrize("array", [np.uint8([2, 0, 1]), np.float32([[2], [0], [1]]), np.eye(3, dtype=bool)[[2, 0, 1]]])
def test_labels_as_arrays(tmp_path, array):
    np.save(tmp_path / "labels.npy", array)
    assert read_labels(tmp_path / "labels.npy", 3).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1\n2\n", "2 labels for 3 samples"),
        ("1\n2\n3\n4\n", "4 labels for 3 samples"),
        ("1\n2.5\n3\n", r"'2\.5' is not a class index"),
        ("1\n-1\n3\n", "'-1' is not a class index"),
        ("cat\ndog\ncat\n", "names 2 classes"),
        ("5,6,1\n7,8,1\n1,1,1\n", "several values"),
    ],
)
def test_wrong_labels(tmp_path, text, cause):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(FileError, match=cause):
        read_labels(tmp_path / "labels.txt", 3)
