"""Text models that return a row for each token."""

import numpy as np
import pytest

import qtool
from tests.support.builder import Builder

TOKENS, WIDTH, PAD = 12, 64, 0


def encoder(head, padding=1.0, spoilt=False):
    """Negative ids count from the end, as in converted ONNX models. `padding` scales that token's row."""
    b = Builder()
    ids, mask = b.input((1, TOKENS), "int32", "input_ids"), b.input((1, TOKENS), "int32", "attention_mask")
    is_negative = b.op("LESS", [ids, b.constant(0, "int32")], dtype="bool")
    wrapped = b.op(
        "SELECT", [is_negative, b.op("ADD", [ids, b.constant(32, "int32")], dtype="int32"), ids], dtype="int32"
    )
    table = b.random.normal(size=(32, WIDTH)) * np.where(np.arange(32) == PAD, padding, -1 if spoilt else 1)[:, None]
    x = b.dense(b.op("GATHER", [table, wrapped], (1, TOKENS, WIDTH)), WIDTH)
    x = b.op("ADD", [x, b.op("RESHAPE", [b.op("CAST", [mask]), [1, TOKENS, 1]], (1, TOKENS, 1))])
    return b.model(head(b, x))


def features(b, x):
    power = b.op("MEAN", [b.op("MUL", [x, x]), [2]], (1, TOKENS, 1), keep_dims=True)
    return b.op("MUL", [x, b.op("RSQRT", [power])])


def tags(b, x):
    return b.dense(x, 9)


def texts(count=40):
    random = np.random.default_rng(1)
    mask = np.int32(np.arange(TOKENS) < random.integers(3, TOKENS + 1, (count, 1)))
    return {"input_ids": np.int32(random.integers(1, 32, mask.shape)) * mask, "attention_mask": mask}


def test_an_encoder_s_features_are_an_embedding_and_tags_are_not():
    task = qtool.quantize(encoder(features), texts()).report["task"]
    assert (task["name"], task["figures"]["cosine"] > 0.999, task["figures"]["neighbours"] > 90) == (
        "embed",
        True,
        True,
    )
    assert qtool.quantize(encoder(tags), texts()).report["task"] is None


@pytest.mark.parametrize("head", [features, tags])
def test_what_the_model_returns_for_padding_is_not_judged(head):
    report = qtool.compare(encoder(head), encoder(head, padding=-5), texts(), min_sqnr=60)
    assert (report["ok"], report["verdict"]["grade"]) == (True, "good")
    assert all(tensor["effect_db"] > 60 for tensor in report["tensors"])


def heads(b, x):
    split = b.op("RESHAPE", [x, [1, TOKENS, 4, WIDTH // 4]], (1, TOKENS, 4, WIDTH // 4))
    keys = b.op("TRANSPOSE", [split, [0, 2, 3, 1]], (1, 4, WIDTH // 4, TOKENS))
    return b.op("MEAN", [keys, [1, 2]], (1, TOKENS))


@pytest.mark.parametrize("head", [features, heads])
def test_the_figures_of_tensors_leave_the_padding_out(head):
    for spoilt in (False, True):
        tensors = qtool.compare(encoder(head), encoder(head, padding=-5, spoilt=spoilt), texts())["tensors"]
        assert (min(tensor["sqnr_db"] for tensor in tensors) < 10) == spoilt


def test_zeros_that_are_no_padding_hide_nothing():
    data = texts()
    data["attention_mask"][:, 1] = data["input_ids"][:, 1] = 0
    data["input_ids"][:, -1] = data["attention_mask"][:, -1] = 1
    data["attention_mask"][:, -2] = data["input_ids"][:, -2] = 0
    assert qtool.compare(encoder(tags), encoder(tags, padding=-5), data, tensor_samples=0)["sqnr_db"] < 10


def test_a_small_part_of_a_joined_output_is_still_judged():
    def joined(factor):
        def head(b, x):
            parts = [b.op("MUL", [b.dense(x, width), scale]) for width, scale in ((20, 1000.0), (2, factor))]
            return b.op("CONCATENATION", parts, (1, TOKENS, 22), axis=2)

        return encoder(head)

    assert qtool.compare(joined(1.0), joined(0.0), texts(), tensor_samples=0)["sqnr_db"] == 0


def test_selecting_among_ids_is_not_picking_rows():
    verdict = qtool.compare(encoder(tags), encoder(tags, spoilt=True), texts(), tensor_samples=0)["verdict"]
    assert verdict["grade"] == "poor"


def test_a_vocabulary_s_logits_call_for_a_softmax():
    model = encoder(lambda b, x: b.dense(x, 40, bias=np.full(40, -9.0)))
    assert "add --logits 0=softmax" in qtool.quantize(model, texts()).report["warnings"][0]
