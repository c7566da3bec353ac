"""Which column feeds which input, and which label belongs to which sample."""

import numpy as np
import pytest

from qtool import formats
from qtool.data import naming
from qtool.data.labels import read_labels
from qtool.data.yolo import read_yolo
from qtool.errors import FileError
from tests.support.builder import Builder
from tests.support.samples import noise, opened, taking


def read(tmp_path, text, **sizes):
    (tmp_path / "d.csv").write_text(text)
    b = Builder()
    model = b.model(*(b.op("ABS", [b.input((1, size), name=name)]) for name, size in sizes.items()))
    return [np.concatenate(sample, 1)[0].tolist() for sample in opened(model, tmp_path / "d.csv")]


@pytest.mark.parametrize(
    "text",
    [
        "wind_0,wind_1,age\n1,0,30\n",
        "Age (years);town;Wind[1];Wind[0];price\n30;Bad Ems;0;1;900\n",
        "# age,wind0,wind1\n30,1,0\n",
        "age,wind_0,wind_1\nyears,-,m/s\n30,1,0\n",
        "sunny,rainy,age\nTrue,FALSE,30\n",
        'date,time,name,a,b,c,notes\n2026-01-05,10:00,Ann Lee,1,0,30,"late; then,\nleft"\n',
    ],
)
def test_columns_reach_their_inputs(tmp_path, text):
    assert read(tmp_path, text, wind=2, age=1) == [[1, 0, 30]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("name,a,b,c\nAnn,1,2,3\nTotal,1,2,3\n", "line 3 is headed 'Total'"),
        ("a,b,c\n1 m,2 m,3 kg\n1,2,3\n", "'1 m' is not a number"),
        ("age,u,v\n30,1,0\n", "'age' stands where input 'wind' is expected"),
        ("a,b,garden,price\n1,2,yes,900\n", "column 'garden': 'yes' is not a number"),
        ("a,b,garden,price\n1,2,True,900\n", "4 values a line"),
        ("a,class,b,survived\n1,2,3,0\n", "4 values a line"),
        ("2026-01-05,red,big,1\n2026-01-06,red,small,2\n", "'2026-01-05' is not a number"),
        ("a,b,c,label\n1,2,3,7\n1,2,7\n", "line 3 has 3 values, but the header names 4"),
        ('a,b,c,notes\n1,2,3,"cut\n1,2,3,ok\n', "line 2 is not a row of a table"),
    ],
)
def test_no_column_takes_the_place_of_another(tmp_path, text, cause):
    with pytest.raises(FileError, match=cause):
        read(tmp_path, text, wind=2, age=1)


def test_the_order_of_columns_that_the_model_does_not_name_is_stated(tmp_path, cli):
    b = Builder()
    formats.save(b.model(b.op("ABS", [b.input((1, 2), name="wind")])), model := tmp_path / "m.tflite")
    for header, said in (("north,east", ["in this order: north, east."]), ("wind_1,wind_0", []), ("0,1", [])):
        (tmp_path / "d.csv").write_text(header + "\n1.5,2\n3,4.5\n")
        outcome = cli("compare", model, model, "--data", tmp_path / "d.csv")
        assert [line.split("them ")[1] for line in outcome.err.splitlines() if line.startswith("Note")] == said


def test_tables_with_the_same_columns_in_two_orders_are_refused(tmp_path):
    for name, text in (("a", "north,east\n1,2\n"), ("b", "id,north,east\n7,3,4\n"), ("c", "east,north\n2,1\n")):
        (tmp_path / f"{name}.csv").write_text(text)
    assert len(opened(taking((1, 2)), [tmp_path / "a.csv", tmp_path / "b.csv"])) == 2
    with pytest.raises(FileError, match=r"c\.csv: has the columns of .*a\.csv in another order"):
        opened(taking((1, 2)), [tmp_path / "a.csv", tmp_path / "c.csv"])


@pytest.fixture
def labels_of(tmp_path):
    """For the files cat/a, dog/b, fox/c and fox/d."""
    for name in ("cat/a", "dog/b", "fox/c", "fox/d"):
        (tmp_path / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "set" / name, noise(4))
    model = taking((1, 4))
    return lambda name: read_labels(tmp_path / name, [opened(model, tmp_path / "set")], model, 3).tolist()


def test_a_separator_within_quotes_is_part_of_the_name(tmp_path, labels_of):
    (tmp_path / "l.csv").write_text('d.npy,"z; y"\nc.npy,"z; y"\nb.npy,"cat, wild"\na.npy,"cat; tabby"\n')
    assert labels_of("l.csv") == [1, 0, 2, 2]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,label\nd,2\nc,2\nbb,1\na,0\n", r"no label for .*b\.npy"),
        ("d 2\nc 2\nbb 1\na 0\n", r"no label for .*b\.npy"),
        ("w.npy,2\nx.npy,2\ny.npy,1\nz.npy,0\n", "no label for .* and 3 more"),
        ("café\ncat\ndog\ndog\n", "line 1 is not UTF-8"),
    ],
)
def test_labels_with_names_never_go_by_position(tmp_path, labels_of, text, cause):
    (tmp_path / "l.csv").write_text(text, "cp1252")
    with pytest.raises(FileError, match=cause):
        labels_of("l.csv")


@pytest.mark.parametrize(
    "text",
    [
        "Class\nfox\ncat\ndog",
        "# animals\nfox\n\ncat\ndog\n",
        "fox, cat, dog",
        "['fox', 'cat', 'dog']",
        "1: cat\n0: fox\n2: dog",
        "My animals\nname;id\nfox;1\ncat;2\ndog;3",
    ],
)
def test_a_list_of_classes_sets_their_order(tmp_path, labels_of, text):
    (tmp_path / "set/Classes.TXT").write_text(text)
    np.save(tmp_path / "names.npy", ["cat", "dog", "fox", "fox"])
    assert labels_of("set") == labels_of("names.npy") == labels_of("set/Classes.TXT") == [1, 2, 0, 0]


@pytest.mark.parametrize(
    ("text", "cause"), [("fox\ncat\ndog\nowl", "lists 4 classes"), ("fox\ncat\ndgo", "'dog' is not")]
)
def test_a_list_of_classes_that_does_not_fit_is_refused(tmp_path, labels_of, text, cause):
    (tmp_path / "set/classes.txt").write_text(text)
    with pytest.raises(FileError, match=cause):
        labels_of("set")


def test_files_of_one_name_are_matched_without_trying_each_pair(monkeypatch):
    seen, names = [], [f"case{number}/image.png" for number in range(50)]
    monkeypatch.setattr(naming, "plain_name", lambda name: seen.append(name) or name)
    assert naming.match_files(names[::-1], names, "labels") == list(range(50))[::-1]
    assert len(seen) == 100


@pytest.mark.parametrize(
    "line",
    [
        "0.5 0.5 0.2 0.4 0.45 0.4 2 0 0 0",
        "0.5 0.5 0.2 0.4 0.45 0.4 2",
        "0.5 0.5 0.2 0.4 0.45 0.4 0.55 0.6 0.55 0.4 0.45 0.6",
        "0.4 0.3 0.6 0.3 0.6 0.7 0.4 0.7",
    ],
)
def test_keypoints_and_outlines_give_the_same_box(tmp_path, line):
    (tmp_path / "a.txt").write_text(f"1 {line}\n")
    assert read_yolo([str(tmp_path / "a.txt")], str(tmp_path))[0] == [pytest.approx((0.4, 0.3, 0.6, 0.7, 1, False))]
