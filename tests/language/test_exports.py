"""Each kind of export is fed what it needs, and costs no more for a long cache."""

import functools
from contextlib import ExitStack

import numpy as np
import pytest

import qtool
from qtool.model import Tensor, constant
from qtool.runtime.litert import Program
from qtool.workloads.language import litert_lm
from qtool.workloads.language.decoding import Conversation, Engine
from qtool.workloads.language.delta_rule import spell_out_delta_rule
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.scoring import Reference
from tests.language.decoders import VOCABULARY, Layout, decoder
from tests.support.builder import Builder
from tests.support.paths import SHARED

PASSAGE = np.random.default_rng(0).integers(VOCABULARY, size=32, dtype=np.int32)
EXPORTS = {
    "per-layer embeddings": Layout(separate_embedder=True, per_layer=True),
    "ring buffer for the GPU": Layout(window=8, span=True),
    "recurrent state": Layout(recurrent=True),
    "dynamic shapes": Layout(is_open=True, context=999),
    "split caches": Layout(split=True, separate_embedder=True),
}


@functools.cache
def decoded(path):
    with ExitStack() as stack:
        return np.array(list(Conversation(Engine(LanguageModel.of_bundle(path), stack)).score(PASSAGE)))


@pytest.mark.parametrize(
    ("layout", "plain"),
    [
        (EXPORTS["ring buffer for the GPU"], Layout(window=8, mask=None)),
        (EXPORTS["recurrent state"], Layout(recurrent=True, prefills=())),
        (EXPORTS["dynamic shapes"], Layout()),
        (EXPORTS["split caches"], Layout()),
    ],
)
def test_it_computes_what_a_plainer_export_does(bundle_of, layout, plain):
    np.testing.assert_allclose(decoded(bundle_of(layout)), decoded(bundle_of(plain))[-23:], atol=1e-4)


@pytest.mark.parametrize("layout", EXPORTS.values(), ids=EXPORTS)
def test_it_is_taken_a_layer_at_a_time(bundle_of, layout):
    reference = Reference(LanguageModel.of_bundle(bundle_of(layout)), PASSAGE[None], threads=1)
    np.testing.assert_allclose(list(reference.logits(0, slice(8, -1))), decoded(bundle_of(layout)), atol=1e-4)


@pytest.mark.parametrize("layout", EXPORTS.values(), ids=EXPORTS)
def test_it_calibrates_itself_and_compares(bundle_of, texts, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(litert_lm, "is_installed", bool)  # it knows these exports only in their exact form
    source, result = bundle_of(layout), tmp_path / "q.litertlm"
    report = qtool.quantize(source, self_calibrate=True, samples=2, output=result, threads=1).report
    compared = qtool.compare(source, result, texts[1], samples=1)

    assert report["proof"] == "run"
    assert 0 < report["task"]["figures"]["kl"] < 0.01
    assert 0 < compared["task"]["figures"]["kl"] < 0.01
    assert not compared["language"]["unmeasured_sections"]


@pytest.mark.parametrize("more", [{}, {"mask": None, "window": 8}, {"split": True}], ids=str)
def test_a_long_cache_is_cut_to_a_passage_and_gives_the_same_logits(bundle_of, more):
    long = bundle_of(Layout(context=1024, **more))
    lm = LanguageModel.of_bundle(long)
    assert (lm.decoder.context, {shape[2] for shape in lm.decoder.decode.cache_shapes.values()}) == (1024, {256})
    assert {t.shape[2] for t in lm.model.graphs[0].inputs if "cache" in t.name} == {1024}
    np.testing.assert_allclose(decoded(long), decoded(bundle_of(Layout(**more))), atol=1e-4)


def test_a_cache_that_meets_an_operator_without_a_rule_stays_whole():
    model = decoder(Layout(context=1024))
    next(op for op in model.operators() if op.kind == "SOFTMAX").kind = "L2_NORMALIZATION"
    for ports in LanguageModel.of_model(model).decoder.signatures:
        assert {shape[2] for shape in ports.cache_shapes.values()} == {1024}


@pytest.mark.parametrize(
    ("layout", "renamed", "named"),
    [
        (Layout(), {"mask": "image_mask"}, "image_mask (float32[1, 1, 1, 32])"),
        (Layout(), {"tokens": "token_type_ids"}, "token_type_ids"),
        (Layout(), {"mask": "param_tensor"}, "param_tensor (float32"),
        (Layout(window=8), {}, "sliding window of local_mask"),
        (Layout(per_layer=True), {}, "only its bundle has the per_layer_embedder"),
    ],
)
def test_a_port_is_never_fed_a_guess(layout, renamed, named):
    model = decoder(layout)
    for signature in model.signatures:
        signature.inputs = {renamed.get(name, name): tensor for name, tensor in signature.inputs.items()}
    assert named in LanguageModel.of_model(model).fault


@pytest.mark.parametrize("count", [1, 5, 64])
def test_the_delta_rule_equals_its_recurrence_even_for_one_key_repeated(count):
    builder, random = Builder(), np.random.default_rng(0)
    q, v, state = (random.normal(size=shape) for shape in ((1, 2, count, 8), (1, 4, count, 6), (1, 4, 8, 6)))
    k = np.stack([np.full((count, 8), 8**-0.5), random.normal(size=(count, 8)) / 4])[None]
    beta, g = random.uniform(0.9, 1, (1, 4, count)), -random.random((1, 4, count)) * [[0], [0.1], [1], [30]]
    operands = [each.astype(np.float32) for each in (q, k, v, beta, g, state)]
    builder.op("CUSTOM", [builder.input(each.shape) for each in operands], v.shape)
    (op,) = builder.graph.operators
    op.custom_code, op.outputs = "gated_delta_update", [*op.outputs, Tensor("state", state.shape)]
    model = builder.model(*op.outputs)
    spell_out_delta_rule(model.graphs[0])
    with Program(model) as program:
        outputs, last = program.session().run(operands)

    q, k = q.repeat(2, axis=1), k.repeat(2, axis=1)
    for at in range(count):
        state = state * np.exp(g[..., at, None, None])
        state += k[..., at, :, None] * beta[..., at, None, None] * (v[..., at, None, :] - k[..., at, None, :] @ state)
        np.testing.assert_allclose(outputs[..., at, None, :], q[..., at, None, :] @ state, atol=1e-4)
    np.testing.assert_allclose(last, state, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma4", "gemma3_ring", "gemma3_dynamic", "qwen3_5", "qwen3_split"])
def test_real_exports_give_the_same_logits_whole_and_a_layer_at_a_time(bundle, name):
    if not (path := SHARED / "bundles" / f"{name}.litertlm").exists():
        pytest.skip("needs ../shared/bundles")
    lm = LanguageModel.of_bundle(path)
    passage = np.resize(PASSAGE + 3, 2 * lm.decoder.chunk)
    with ExitStack() as stack:
        whole = list(Conversation(Engine(lm, stack)).score(passage))
    reference = Reference(lm, passage[None], threads=1)
    np.testing.assert_allclose(list(reference.logits(0, slice(lm.decoder.chunk, -1))), whole, atol=1e-4)


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_trained_grid_is_kept_and_tells_the_block_size(bundle, texts, calibrated):
    model, snapped = decoder(Layout()), {}
    for tensor in (t for t in model.tensors() if t.is_constant and len(t.shape) == 2):
        blocks = tensor.real().reshape(-1, 32)
        scales = np.abs(blocks).max(axis=1, keepdims=True) / 7
        tensor.data = snapped.setdefault(tensor.name, constant("", np.rint(blocks / scales) * scales)).data
    text = {"calibration": texts[0], "tokenizer": bundle.parent, "samples": 4} if calibrated else {}

    result = qtool.quantize(model, weights="int4", **text).model

    layers = (op.operand(1) for op in result.operators() if op.kind == "FULLY_CONNECTED")
    stored = {tensor.name: tensor.real() for tensor in layers if tensor.dtype == "int4"}
    assert stored.keys() == snapped.keys()
    for name, values in stored.items():
        np.testing.assert_allclose(values.reshape(-1, 32), snapped[name].real(), rtol=2**-8)
