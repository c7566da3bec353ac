import numpy as np
import pytest

import qtool
from qtool.data import DataOptions, open_data
from tests.support.builder import Builder

tokenizers = pytest.importorskip("tokenizers")

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", *"abcdefghijklmnopqrstuvwxyz", ","]
NAMED = ("input_ids", "token_type_ids", "attention_mask")


@pytest.fixture
def tokenizer(tmp_path):
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    made.add_special_tokens(WORDS[:4])
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def encoder(names=NAMED, order=(0, 1, 2), vocabulary=None):
    b = Builder()
    inputs = {role: b.input((1, 8), "int32", names[role]) for role in order}
    words = b.op("GATHER", [b.weights(vocabulary or len(WORDS), 16), inputs[0]], (1, 8, 16))
    types = b.op("GATHER", [b.weights(2, 16), inputs[1]], (1, 8, 16))
    mask = b.op("RESHAPE", [b.op("CAST", [inputs[2]]), b.constant([1, 8, 1], "int32")], (1, 8, 1))
    masked = b.op("MUL", [b.op("ADD", [words, types]), mask])
    return b.model(b.dense(b.op("RESHAPE", [masked, b.constant([1, 128], "int32")], (1, 128)), 4))


def read(tokenizer, text, name="texts.txt", model=None):
    (path := tokenizer.with_name(name)).write_bytes(text.encode())
    (samples,) = open_data(model or encoder(), path, DataOptions(tokenizer=tokenizer))
    return [[array[0].tolist() for array in sample] for sample in samples]


def test_quotes_are_part_of_a_sentence(tokenizer):
    assert read(tokenizer, '"a"b c\n')[0][0] == [1, 0, 4, 0, 5, 6, 2, 3]


def test_a_text_is_marked_and_padded_or_cut(tokenizer):
    short, long = read(tokenizer, "a b\nc d e f g h i j k\n")
    assert short == [[1, 4, 5, 2, 3, 3, 3, 3], [0] * 8, [1, 1, 1, 1, 0, 0, 0, 0]]
    assert long == [[1, 6, 7, 8, 9, 10, 11, 2], [0] * 8, [1] * 8]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
@pytest.mark.parametrize("names", [NAMED, ("args_0", "args_1", "args_2")])
def test_a_pair_reaches_the_right_inputs_whatever_their_names_and_order(tokenizer, names, order):
    wanted = [[1, 4, 2, 5, 6, 2, 3, 3], [0, 0, 0, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 1, 0, 0]]
    assert read(tokenizer, "a\tb c", model=encoder(names, order)) == [[wanted[role] for role in order]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("windows.txt", "\ufeffa , b\r\n\r\nc\t\r\n"),
        ("train.tsv", "sentence\tlabel\na , b\t1\nc\t0\n"),
        ("numbered.tsv", "0\ta , b\n1\tc\n"),
        ("sheet.csv", 'Text,Label\n"a , b",good\nc,bad\n'),
        ("sheet.CSV", "text;label\na , b;good\n;\nc;bad\n"),
    ],
)
def test_files_as_users_keep_them_give_the_same_samples(tokenizer, name, text):
    assert read(tokenizer, text, name) == read(tokenizer, "a , b\nc\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb\tc\n", "line 1 has 1, line 2 has 2"),
        ("a\tb\tc\n", "line 1 has 3"),
        ('\ufeff{"text": "a"}\n', "is JSON"),
        ("1.npz\n2.npz\n", "is a list of files"),
        ("\n", "holds no samples"),
        ("z\n", "the value 29, but the model knows only 20"),
    ],
)
def test_what_cannot_be_read_as_meant_is_refused(tokenizer, text, message):
    with pytest.raises(qtool.FileError, match=message):
        read(tokenizer, text, model=encoder(vocabulary=20))


def test_the_tokenizer_of_a_smaller_vocabulary_is_doubted(tokenizer):
    (path := tokenizer.with_name("texts.txt")).write_text("a b")
    (samples,) = open_data(encoder(vocabulary=2000), path, DataOptions(tokenizer=tokenizer))
    assert any("has 31 tokens, and the model 2,000" in str(warning) for warning in samples.warnings)


def test_the_commands_take_pairs_as_they_take_the_same_arrays(cli, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    qtool.save(encoder(), "model.tflite")
    letters = np.random.default_rng(0).choice(WORDS[4:30], (24, 4))
    samples = read(tokenizer, "".join("{} {}\t{} {}\n".format(*row) for row in letters))
    np.savez("arrays.npz", *np.array(samples).transpose(1, 0, 2))
    text = ("texts.txt", "--tokenizer", tokenizer)
    assert cli("quantize", "model.tflite", "--calibration", *text, "-o", "text.tflite").code == 0
    assert cli("quantize", "model.tflite", "--calibration", "arrays.npz", "-o", "arrays.tflite").code == 0
    assert (tmp_path / "text.tflite").read_bytes() == (tmp_path / "arrays.tflite").read_bytes()
    assert cli("compare", "model.tflite", "text.tflite", "--data", *text, "--json").report["sqnr_db"] > 30
    assert cli("calibrate", "model.tflite", *text, "-o", "ranges.json", "--json").report["samples"] == 24
    assert "add --tokenizer" in cli("quantize", "model.tflite", "--calibration", "texts.txt").err
