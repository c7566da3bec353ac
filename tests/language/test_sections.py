"""What is done to each section of a bundle, and what is said of those that text does not reach."""

import json

import numpy as np
import pytest

import qtool
from qtool.formats.bundle import read_bundle
from qtool.model import constant
from qtool.workloads.language.language_model import LanguageModel
from tests.language import decoders
from tests.language.decoders import Layout, write_bundle
from tests.support.builder import Builder

pytestmark = pytest.mark.usefixtures("bundle")  # it skips without the extra


def encoder():
    builder = Builder()
    return builder.model(builder.dense(builder.input((1, 128)), 64))


def test_int4_goes_to_the_decoder_and_the_embedder_and_the_rest_is_named(cli, texts, tmp_path):
    source, result = write_bundle(tmp_path, Layout(separate_embedder=True), encoder=encoder()), tmp_path / "q.litertlm"
    flags = ("--weights", "int4", "--block-size", 32, "--calibration", texts[0], "--samples", 4)

    summary = cli("quantize", source, *flags, "-o", result).out
    compared = cli("compare", source, result, "--data", texts[1], "--samples", 1, "--json").report

    models = LanguageModel.of_bundle(result).models
    types = {each.role: {t.dtype for t in model.tensors() if t.quantization} for each, model in models.items()}
    assert types == {"prefill_decode": {"int4"}, "embedder": {"int4"}, "vision_encoder": {"int8"}}
    assert [line.split()[1] for line in summary.splitlines() if "not measured" in line] == ["vision_encoder:"]
    assert compared["language"]["unmeasured_sections"] == ["vision_encoder"]


def test_a_section_that_is_already_quantized_keeps_its_bytes(tmp_path):
    source, result = write_bundle(tmp_path, Layout(), encoder=qtool.quantize(encoder()).model), tmp_path / "q.litertlm"
    report = qtool.quantize(source, weights="int4", output=result).report

    written = read_bundle(result)
    (section,) = (each for each in written.sections if each.role == "vision_encoder")
    assert written.content(section) == (tmp_path / "encoder.tflite").read_bytes()
    assert [each["already_quantized"] for each in report["language"]["sections"]] == [False, True]


def swap_two_words(document):
    vocabulary, (first, second) = document["model"]["vocab"], decoders.WORDS[-2:]
    vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]


def lower_the_case(document):
    document["normalizer"] = {"type": "Lowercase"}


def with_tokenizer(folder, monkeypatch, change):
    change(document := json.loads(decoders.hugging_face_tokenizer()))
    monkeypatch.setattr(decoders, "hugging_face_tokenizer", json.dumps(document, indent=1, sort_keys=True).encode)
    return write_bundle(folder, Layout())


@pytest.mark.parametrize(("change", "code"), [(swap_two_words, 3), (lower_the_case, 3), (len, 0)])
@pytest.mark.parametrize("given", [False, True])
def test_only_bundles_with_one_tokenizer_are_compared(cli, bundle, texts, tmp_path, monkeypatch, change, code, given):
    other, flags = with_tokenizer(tmp_path, monkeypatch, change), ("--tokenizer", bundle.parent) * given
    outcome = cli("compare", bundle, other, "--data", texts[1], "--samples", 1, "--goal", "kl=1", *flags)
    assert (outcome.code, "tokenizer" in outcome.err) == (code, code == 3)


def test_a_bundle_is_held_to_the_tokenizer_of_a_bare_model(cli, bundle, texts, tmp_path, monkeypatch):
    other, bare = with_tokenizer(tmp_path, monkeypatch, swap_two_words), bundle.with_name("model.tflite")
    outcome = cli("compare", bare, other, "--data", texts[1], "--tokenizer", bundle.parent)
    assert (outcome.code, "its token 190 is" in outcome.err) == (3, True)


@pytest.mark.parametrize("broken", [(0,), (1,), (0, 1)], ids=["float", "quantized", "both"])
def test_no_gate_passes_on_nan(cli, bundle, texts, tmp_path, monkeypatch, broken):
    parameters = decoders.parameters() | {"norm": constant("norm", np.full(decoders.WIDTH, np.nan))}
    monkeypatch.setattr(decoders, "parameters", lambda: parameters)
    nan = write_bundle(tmp_path, Layout())
    models = [nan if side in broken else bundle for side in (0, 1)]
    outcome = cli("compare", *models, "--data", texts[1], "--samples", 1, "--goal", "kl=1000")
    assert (outcome.code, f"{nan}: the logits are NaN" in outcome.err) == (3, True)
