import tracemalloc
from types import SimpleNamespace

import pytest

from qtool.errors import FileError
from qtool.workloads.language import text


@pytest.mark.parametrize("content", ["one\ncafé".encode()[:-1], "one\ncafé".encode("cp1252"), "one".encode("utf-16")])
def test_text_that_is_not_utf_8_is_refused_also_in_a_folder(tmp_path, content):
    (tmp_path / "a.txt").write_text("good")
    (tmp_path / "b.txt").write_bytes(content)
    with pytest.raises(FileError, match=r"b\.txt: line \d is not UTF-8"):
        list(text.read_text([tmp_path]))


def test_a_long_text_is_not_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_BLOCKS", 16)
    (tmp_path / "a.txt").write_text("".join(letter * 2_000_000 for letter in "abcd"))
    letters = SimpleNamespace(encode=lambda words: list(words.replace("\n", "").encode()))

    tracemalloc.start()
    passages = text.cut_passages(text.read_text([tmp_path]), letters, 4, 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert bytes(passages[:, 0].tolist()) == b"abcd"
    assert peak < 2_000_000
