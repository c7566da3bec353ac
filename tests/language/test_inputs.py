"""Text as users keep it, and what is said about bundles, tokenizers and flags that will not do."""

import json
import mmap
import sys

import numpy as np
import pytest

import qtool
from qtool.formats.bundle import read_bundle
from qtool.workloads.language.language_model import LanguageModel
from tests.language.decoders import WORDS, Layout, decoder, hugging_face_tokenizer, words
from tests.support.paths import ROOT

LINES = [words(40, seed) for seed in range(4)]
FORMS = {
    "a.txt": "\r\n\r\n".join(LINES).encode("utf-8-sig"),
    "a.jsonl": "\n\n".join(json.dumps({"id": "ban", "Text": line}) for line in LINES).encode("utf-8-sig"),
    "chat.JSONL": json.dumps({"messages": [{"role": "user", "content": line} for line in LINES]}).encode(),
    "list.json": json.dumps(LINES, indent=2).encode(),
}


def test_every_form_of_text_gives_the_same_tokens(bundle, tmp_path):
    files = {f"folder/sub/{number}.md": line.encode() for number, line in enumerate(LINES)}
    files |= {"folder/.git/config": b"ban ban", "folder/logo.png": b"\x89PNG\0\0", "plain": " ".join(LINES).encode()}
    for name, content in (FORMS | files).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    lm = LanguageModel.of_bundle(bundle)
    expected = lm.passages([tmp_path / "plain"], 1000)

    assert expected.shape == (5, 32)
    assert (expected[:, 0] == WORDS.index("<s>")).tolist() == [False, True, False, True, False]
    for name in (*FORMS, "folder"):
        np.testing.assert_array_equal(lm.passages([tmp_path / name], 1000), expected, name)


def test_passages_come_from_all_over_a_long_text(bundle, tmp_path):
    (tmp_path / "long.txt").write_text("".join(f"{word} " * 3000 for word in WORDS[10:14]))
    assert LanguageModel.of_bundle(bundle).passages([tmp_path / "long.txt"], 128)[:, 9].tolist() == [10, 11, 12, 13]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b" \n", "holds no text"),
        ("short.txt", b"ban bap", "has 2 tokens"),
        ("x.npy", b"\x93NUMPY\x01\0", "a NumPy array"),
        ("cut.jsonl", b'{"text": "ban"}\n{"text": "ba', "line 2 is not JSON"),
        ("other.jsonl", b'{"body": "ban"}', "their fields are body"),
    ],
)
def test_bad_text_is_named(cli, bundle, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    outcome = cli("quantize", bundle, "--calibration", tmp_path / name, "-o", tmp_path / "q.litertlm")
    assert (outcome.code, list(tmp_path.iterdir())) == (3, [tmp_path / name])
    assert name in outcome.err
    assert cause in outcome.err


@pytest.mark.parametrize("kept", [8, 20, 100, 20_000, 200_000, -1])
def test_a_bundle_that_is_cut_off_is_exit_3(cli, bundle, texts, tmp_path, kept):
    (path := tmp_path / "cut.litertlm").write_bytes(bundle.read_bytes()[:kept])
    for arguments in (["quantize"], ["inspect"], ["check"], ["compare", "--data", texts[1], bundle]):
        outcome = cli(*arguments, path)
        assert outcome.code == 3
        assert "cut.litertlm: the bundle is cut off" in outcome.err


@pytest.mark.parametrize("kind", ["LlmMetadataProto", "HF_Tokenizer_Zlib"])
def test_a_damaged_section_is_exit_3_even_where_nothing_needs_it(cli, bundle, tmp_path, kind):
    (section,), content = read_bundle(bundle).find(kind), bytearray(bundle.read_bytes())
    content[section.start : section.start + section.size] = bytes(section.size)
    (path := tmp_path / "damaged.litertlm").write_bytes(content)
    outcome = cli("quantize", path)
    assert (outcome.code, list(tmp_path.iterdir())) == (3, [path])
    assert "cannot be read" in outcome.err


def test_a_quantized_bundle_is_not_told_to_add_data(cli, bundle, tmp_path):
    qtool.quantize(bundle, output=tmp_path / "q.litertlm")
    outcome = cli("quantize", tmp_path / "q.litertlm")
    assert outcome.code == 3
    assert outcome.err.endswith("already quantized. Start from the float model.\n")


def test_no_damage_to_the_header_ends_in_a_traceback(bundle, tmp_path):
    content, refused = bundle.read_bytes(), 0
    for at in range(8, int.from_bytes(content[24:32], "little"), 3):
        (path := tmp_path / f"{at}.litertlm").write_bytes(
            content[:at] + bytes([content[at] ^ 0xA5]) + content[at + 1 :]
        )
        try:
            LanguageModel.of_bundle(path)
        except qtool.FileError:
            refused += 1
        path.unlink()
    assert refused > 40


def test_a_model_is_read_where_the_system_cannot_map_its_offset(bundle, monkeypatch):
    monkeypatch.setattr(mmap, "ALLOCATIONGRANULARITY", 1 << 30)
    tables = (
        next(t for t in m.tensors() if t.name == "table")
        for m in (LanguageModel.of_bundle(bundle).model, decoder(Layout()))
    )
    np.testing.assert_array_equal(*(table.real() for table in tables))


def test_ports_that_are_not_understood_are_named(cli, bundle, texts, tmp_path):
    qtool.save(decoder(Layout(tokens="pieces")), tmp_path / "odd.tflite")
    for model, port in (
        (tmp_path / "odd.tflite", "pieces (int32[1, 1])"),
        (ROOT / "samples/digits.tflite", "float32["),
    ):
        outcome = cli("quantize", model, "--tokenizer", bundle.parent, "--calibration", texts[0], "-o", tmp_path / "q")
        assert outcome.code == 3
        assert port in outcome.err


def test_a_tokenizer_must_be_there_and_fit(cli, bundle, texts, tmp_path):
    (tmp_path / "larger.json").write_bytes(hugging_face_tokenizer().replace(b'"ban": 3', b'"ban": 999'))
    arguments = ("quantize", bundle.with_name("model.tflite"), "--calibration", texts[0], "-o", tmp_path / "q.tflite")
    assert "Add --tokenizer" in cli(*arguments).err
    assert "knows only 192" in cli(*arguments, "--tokenizer", tmp_path / "larger.json").err
    assert "cannot be read" in cli(*arguments, "--tokenizer", texts[0]).err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--mode", "int8", "--self-calibrate"), "gibberish"),
        (("-o", "q.tflite"), "needs the extension .litertlm"),
        (("--max-bytes", 200_000), "needs text"),
        (("--self-calibrate", "--calibration", "notes.txt"), "Give one of them"),
        (("--target", "tflite-micro"), "for --target litert"),
    ],
)
def test_flags_that_do_not_suit_a_bundle_are_refused(cli, bundle, flags, cause):
    outcome = cli("quantize", bundle, *flags)
    assert outcome.code == 2
    assert cause in outcome.err


def test_labels_as_an_array_are_refused_as_a_file_of_them_is(bundle):
    with pytest.raises(qtool.UsageError, match="--labels does not apply"):
        qtool.quantize(bundle, labels=np.array([0, 1]))


def test_without_the_extra_a_bundle_names_it(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "litert_lm_builder", None)
    (tmp_path / "model.litertlm").write_bytes(b"LITERTLM" + bytes(100))
    outcome = cli("quantize", tmp_path / "model.litertlm")
    assert outcome.code == 3
    assert "pip install 'tflite-qtool[lm]'" in outcome.err


@pytest.mark.parametrize("name", ["x.litertlm", "x.cc"])
def test_a_bare_model_is_not_saved_under_the_name_of_something_else(cli, tmp_path, name):
    digits = ROOT / "samples/digits.tflite"
    with pytest.raises(qtool.UsageError, match=name):
        qtool.save(qtool.load(digits), tmp_path / name)
    assert cli("quantize", digits, "-o", tmp_path / name).code == 2
    assert not list(tmp_path.iterdir())
