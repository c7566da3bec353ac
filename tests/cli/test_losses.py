"""No output replaces an input or another kind of file, and no report names a sample."""

import json
import os
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import qtool
from qtool.data.inventory import files_of, without_paths
from tests.language import decoders
from tests.support.builder import Builder

COMPARE = ["compare", "f.tflite", "q.tflite", "--data", "x.npy", "--tensor-samples", "0"]
WRITERS = {
    "model": ["quantize", "f.tflite", "-o"],
    "recipe": ["quantize", "f.tflite", "--save-recipe"],
    "ranges": ["calibrate", "f.tflite", "x.npy", "-o"],
    **{flag: [*COMPARE, f"--{flag}"] for flag in ("html", "markdown", "junit")},
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    b, folder = Builder(), tmp_path_factory.mktemp("originals")
    qtool.save(b.model(b.conv(b.input((1, 8, 8, 1)), 2)), folder / "f.tflite")
    np.save(folder / "x.npy", b.samples(12)[0])
    qtool.quantize(folder / "f.tflite", folder / "x.npy", effort="fast", output=folder / "q.tflite")
    (folder / "ward").mkdir()
    for index, pixels in enumerate(b.random.integers(0, 256, (12, 8, 8), np.uint8)):
        Image.fromarray(pixels * (index > 0)).save(folder / f"ward/Ann Smith {index}.png")
    (folder / "ward/Ann Smith notes.pdf").write_text("private")
    (folder / "list.txt").write_text("".join(f"ward/Ann Smith {index}.png\n" for index in range(12)))
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "work"))
    return tmp_path / "work"


@pytest.mark.parametrize("kind", WRITERS)
def test_an_output_replaces_only_its_own_kind(cli, folder, kind):
    (folder / "notes.md").write_text("# My notes")
    (folder / "tokenizer.json").write_text('{"version": "1.0", "model": {}}')
    shutil.copy("x.npy", "array.tflite")
    assert cli(*WRITERS["recipe" if kind == "ranges" else "ranges"], "other").code == 0
    for name in ("notes.md", "tokenizer.json", "array.tflite", "other", "ward/Ann Smith 3.png", "f.tflite"):
        before = (folder / name).read_bytes()
        outcome = cli(*WRITERS[kind], name)
        assert (outcome.code, (folder / name).read_bytes()) == (3, before)
        assert "never writes over" in outcome.err
    assert [cli(*WRITERS[kind], "own").code for _ in range(2)] == [0, 0]


def test_python_and_convert_spare_other_files_too(cli, folder):
    for write in (
        lambda: qtool.save(qtool.load("f.tflite"), "x.npy"),
        lambda: qtool.quantize("f.tflite", output="x.npy"),
    ):
        with pytest.raises(qtool.FileError, match="never writes over"):
            write()
    (folder / "main.cc").write_text("int main() {}")
    assert cli("convert", "f.tflite", "-o", "main.cc").code == 3
    assert cli("run-op", "saturate", "1", "-o", "list.txt").code == 3


def test_a_listed_sample_is_spared_even_if_it_is_not_read(cli, folder):
    for index, sample in enumerate(np.load("x.npy")):
        np.save(f"{index}.npy", sample)
    (folder / "arrays.txt").write_text("".join(f"{index}.npy\n" for index in range(12)))
    line = ["run-op", "layer", "q.tflite", "--op", "1", "--data", "arrays.txt", "--samples", "1", "-o"]
    assert "this is an input" in cli(*line, "5.npy").err
    assert [cli(*line, "codes.npy").code for _ in range(2)] == [0, 0]


def test_a_list_with_a_faulty_line_still_spares_the_files_of_the_others(tmp_path):
    for name in ("0.npy", "2.npy"):
        np.save(tmp_path / name, np.zeros(1))
    (listing := tmp_path / "arrays.txt").write_text("0.npy\n1.npy\n2.npy\n")

    assert set(files_of(listing)) == {str(listing), str(tmp_path / "0.npy"), str(tmp_path / "2.npy")}


@pytest.mark.parametrize("data", ["ward", "list.txt"])
def test_files_to_share_name_no_sample_and_the_terminal_does(cli, folder, data):
    given = [folder / data, "--mean", "0", "--std", "255"]
    calibrated = cli("calibrate", "f.tflite", *given, "-o", "r.json")
    documents = ["--html", "r.html", "--markdown", "r.md", "--junit", "r.xml", "--json"]
    compared = cli("compare", "f.tflite", "q.tflite", "--data", *given, *documents)
    shared = [compared.out, *(path.read_text() for path in folder.glob("r.*"))]
    shared.append(json.dumps(qtool.calibrate("f.tflite", folder / data, mean=0, std=255)))
    assert len(shared) == 6
    assert not [text for text in shared if "Smith" in text or "Ann " in text or str(folder) in text]
    assert any("constant" in warning for warning in compared.report["warnings"])
    assert "Ann Smith 0.png" in calibrated.err
    assert "Ann Smith 0.png" in compared.err
    assert "shows photos" in compared.err


def test_a_word_that_is_also_the_name_of_a_folder_stays():
    warnings = without_paths(["ward: one ward, such as ward/Ann Smith 1.png. Is that real?"], "ward")
    assert warnings == ["<data>: one ward, such as <data>. Is that real?"]


def test_a_report_holds_no_words_of_the_text(cli, folder):
    pytest.importorskip("tokenizers")
    pytest.importorskip("litert_lm_builder")
    decoders.write_bundle(folder, decoders.Layout())
    (folder / "text.txt").write_text(text := decoders.words(400, 0))
    outcome = cli("compare", "model.litertlm", "model.litertlm", "--data", "text.txt", "--samples", "1", "--json")
    assert outcome.report["language"]["continuations"]
    assert " ".join(text.split()[:4]) not in outcome.out


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of mapped files")
@pytest.mark.parametrize("line", ["convert f.tflite", "quantize f.tflite", "quantize f.tflite --data x.npy"])
@pytest.mark.parametrize("output", ["out.tflite", "out.circle"])
def test_no_file_is_mapped_when_it_is_renamed(cli, monkeypatch, line, output):
    """Windows forbids that."""

    def replace(source, target, original=os.replace):
        with open("/proc/self/maps") as maps:
            mapped.append(os.path.realpath(source) in maps.read())
        original(source, target)

    mapped = []
    monkeypatch.setattr(os, "replace", replace)
    assert cli(*line.split(), "-o", output).code == 0
    assert mapped == [False]


def test_litert_gets_the_bytes_of_a_file_whose_path_it_cannot_open(monkeypatch):
    from ai_edge_litert import interpreter

    def only_ascii(model_path=None, original=interpreter.Interpreter, **options):
        assert (model_path or b"").isascii()
        return original(model_path, **options)

    monkeypatch.setattr(interpreter, "Interpreter", only_ascii)
    monkeypatch.setattr("qtool.runtime.litert._OPENS_ONLY_ASCII_PATHS", True)
    assert qtool.check(shutil.copy("q.tflite", "modèle.tflite"))["loaded_on"]


@pytest.mark.parametrize("flags", [["--keep-float", "nothing"], ["--data", "a\n::b.npy"], ["a\n::b"]])
def test_a_line_break_in_a_name_starts_no_line(cli, flags):
    outcome = cli("quantize", shutil.copy("f.tflite", "a\n::b.tflite"), *flags)
    assert "a\\n::b" in outcome.err
    assert "\n::" not in outcome.err


@pytest.mark.parametrize(
    "options",
    [{"goal": ["kl=1"]}, {"goal": {"kl": "1"}}, {"min_sqnr": "20"}, {"samples": 2.5}, {"mean": "1"}, {"baseline": 3}],
)
def test_an_argument_of_the_wrong_type_is_a_usage_error(options):
    with pytest.raises(qtool.UsageError, match=f"{next(iter(options))} must be"):
        qtool.compare("f.tflite", "q.tflite", "x.npy", **options)


def test_numpy_numbers_are_numbers():
    assert qtool.compare("f.tflite", "q.tflite", "x.npy", min_sqnr=np.float32(3), tensor_samples=np.int64(0))["ok"]
