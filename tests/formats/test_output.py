import os

import pytest

import qtool
from qtool.formats.output import atomic_output, require_writable
from tests.support import format_models

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs links, pipes or resource limits")


def test_an_interrupted_write_leaves_the_earlier_output(tmp_path):
    def interrupt():
        with atomic_output(path) as temporary:
            temporary.write_text("half")
            raise KeyboardInterrupt

    (path := tmp_path / "out.tflite").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        interrupt()
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_watchers_hear_of_an_unfinished_output_before_it_exists(tmp_path, monkeypatch):
    heard = []
    monkeypatch.setattr("qtool.formats.output.watchers", [lambda path: heard.append((path, path.exists()))])
    monkeypatch.chdir(tmp_path)
    with atomic_output("out.txt") as temporary:
        assert heard == [(tmp_path.resolve() / temporary.name, False)]


@posix_only
def test_a_write_that_runs_out_of_room(tmp_path):
    import resource

    (path := tmp_path / "out.tflite").write_text("earlier")
    model, limit = format_models.convolutional(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limit[1]))
    try:
        with pytest.raises(qtool.FileError, match=r"out\.tflite: it cannot be written"):
            qtool.save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_the_input_is_never_replaced(saved, tmp_path):
    model = qtool.load(saved())
    with pytest.raises(qtool.FileError, match="never writes over"):
        qtool.save(model, tmp_path / ".." / tmp_path.name / "model.tflite")


def test_the_extension_picks_the_format(saved):
    assert saved(name="a.CIRCLE").read_bytes()[4:8] == b"CIR0"
    assert saved(name="a.bin").read_bytes()[4:8] == b"TFL3"


def test_unwritable_paths_are_found_early(tmp_path):
    require_writable(tmp_path / ("x" * 250))
    for path, words in (tmp_path / "missing" / "out.tflite", "Create its folder"), (tmp_path, "names a folder"):
        with pytest.raises(qtool.FileError, match=words):
            require_writable(path)
    assert not list(tmp_path.iterdir())


@posix_only
def test_links_and_permissions_stay_and_pipes_are_refused(saved, tmp_path):
    (target := tmp_path / "target.tflite").touch(0o600)
    (tmp_path / "link.tflite").symlink_to(target)
    assert saved(name="link.tflite").is_symlink()
    assert (qtool.load(target).format, target.stat().st_mode & 0o777) == ("tflite", 0o600)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(qtool.FileError, match="pipe"):
        saved(name="pipe")
