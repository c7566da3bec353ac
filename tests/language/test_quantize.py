"""From bundle to bundle, with and without text."""

import functools

import numpy as np
import pytest

import qtool
from qtool.api import passages
from qtool.formats.bundle import MODEL, read_bundle
from qtool.workloads.language import litert_lm
from qtool.workloads.language.language_model import LanguageModel
from tests.language.decoders import HIDDEN, Layout
from tests.support.builder import Builder

INT4 = {"weights": "int4", "block_size": 32}
FLAGS = ("--weights", "int4", "--block-size", 32)


@pytest.fixture(scope="module")
def quantized(bundle, texts, tmp_path_factory):
    """The path and the report of a run on the usual bundle. `text=True` calibrates it."""

    @functools.cache
    def run(text=False, **options):
        path = tmp_path_factory.mktemp("result") / "q.litertlm"
        return path, qtool.quantize(bundle, texts[0] if text else None, output=path, **{"threads": 1} | options).report

    return run


@pytest.fixture(scope="module")
def kl(bundle, texts):
    """On text that no run has seen."""
    return functools.cache(
        lambda path, of=bundle: qtool.compare(of, path, texts[1], samples=16)["task"]["figures"]["kl"]
    )


def test_the_command_writes_a_bundle_beside_the_input_and_keeps_its_other_sections(cli, bundle, texts):
    report = cli("quantize", bundle, *FLAGS, "--calibration", texts[0], "--samples", 8, "--json").report

    assert report["output"]["path"] == str(bundle.with_name("model.dynamic.int4.litertlm"))
    assert (report["settings"]["mode"], report["output"]["format"], report["proof"]) == ("dynamic", "litertlm", "run")
    assert report["proved_on"] == ("litert-lm" if litert_lm.is_installed() else "litert")
    assert (report["task"]["headline"], report["samples"]) == ("kl", {"used": 8, "judged": 2, "held_back": True})
    assert any("only 192 tokens" in warning for warning in report["warnings"])
    before, after = read_bundle(bundle), read_bundle(report["output"]["path"])
    assert [each[:2] for each in before.sections] == [each[:2] for each in after.sections]
    for old, new in zip(before.sections, after.sections, strict=True):
        assert new.size < old.size / 3 if old.kind == MODEL else before.content(old) == after.content(new)
    assert before.identity != after.identity


def test_the_report_has_every_key_that_another_models_has(quantized):
    builder = Builder()
    other = qtool.quantize(builder.model(builder.dense(builder.input((1, 32)), 8))).report
    assert quantized(**INT4)[1].keys() == {*other, "language"}


def test_googles_own_tool_unpacks_the_result(quantized, tmp_path):
    from litert_lm_builder import unpack

    unpack(str(quantized(**INT4)[0]), str(tmp_path))
    (model,) = map(qtool.load, tmp_path.glob("*.tflite"))
    assert {op.operand(1).dtype for op in model.operators() if op.kind == "FULLY_CONNECTED"} == {"int4"}


def test_text_lowers_the_divergence_at_the_same_size(quantized, kl):
    (plain, unmeasured), (fitted, measured) = quantized(**INT4), quantized(text=True, **INT4)
    assert kl(fitted) < 0.7 * kl(plain)
    assert fitted.stat().st_size == pytest.approx(plain.stat().st_size, abs=1000)
    assert measured["task"]["figures"]["kl"] == pytest.approx(kl(fitted), rel=0.3)
    assert (unmeasured["task"], unmeasured["sqnr_db"]) == (None, None)


def test_so_does_text_that_the_model_writes(quantized, kl, monkeypatch):
    monkeypatch.setitem(passages.OWN_TOKENS, "normal", 0)  # the fewest, for time
    path, report = quantized(self_calibrate=True, **INT4)
    assert kl(path) < 0.85 * kl(quantized(**INT4)[0])
    assert report["language"]["text"] == "own"


def test_int4_per_channel_gains_too(quantized, kl):
    assert kl(quantized(text=True, weights="int4")[0]) < 0.7 * kl(quantized(weights="int4")[0])


def test_best_uses_more_of_a_long_text_to_err_less(kl, bundle, texts, tmp_path, monkeypatch):
    """The budgets shrink with the model. The table stays float, since no fit lowers the error of its lookup."""
    monkeypatch.setattr(passages, "_FEWEST_TOKENS", 0)
    monkeypatch.setattr(passages, "_FEWEST_TOKENS_PER_COLUMN", 0)
    monkeypatch.setattr(passages, "_JUDGED_TOKENS", 32)
    monkeypatch.setattr(passages, "GIVEN_TOKENS", {effort: n // 128 for effort, n in passages.GIVEN_TOKENS.items()})
    normal, best = (
        qtool.quantize(
            bundle, texts[0], effort=effort, keep_float="table", output=tmp_path / f"{effort}.litertlm", **INT4
        )
        for effort in ("normal", "best")
    )
    assert kl(tmp_path / "best.litertlm") < 0.85 * kl(tmp_path / "normal.litertlm")
    assert best.report["language"]["fitted_tokens"] == 2 * normal.report["language"]["fitted_tokens"]


def test_a_wide_model_gets_the_text_that_it_needs_whatever_the_budget(bundle, texts, monkeypatch):
    monkeypatch.setattr(passages, "_FEWEST_TOKENS", 0)
    monkeypatch.setattr(passages, "_JUDGED_TOKENS", 32)
    monkeypatch.setitem(passages.GIVEN_TOKENS, "normal", 32)
    report = qtool.quantize(bundle, texts[0], **INT4).report
    assert report["language"]["fitted_tokens"] >= 2 * HIDDEN
    assert not any("The fit had only" in warning for warning in report["warnings"])


def test_signatures_and_a_tied_table_still_share_their_weights(quantized):
    model = LanguageModel.of_bundle(quantized(text=True, **INT4)[0]).model
    assert len({tensor.data for tensor in model.tensors() if tensor.dtype == "int4"}) == 15


def test_threads_change_no_byte(quantized):
    options = {"text": True, "effort": "best", "max_bytes": 170_000}
    assert quantized(**options)[0].read_bytes() == quantized(**options, threads=3)[0].read_bytes()


def test_max_bytes_goes_first_to_the_weights_that_gain_most(bundle, texts, kl, quantized, tmp_path):
    """A bare model, since a bundle's sizes move in steps that are large beside this one."""
    bare, options = bundle.with_name("model.tflite"), {"tokenizer": bundle.parent, **INT4}
    least = qtool.quantize(bare, **options).report["output"]["bytes"]
    limit = least + 12_000  # under a third of the way to int8
    qtool.quantize(bare, texts[0], max_bytes=limit, output=tmp_path / "q.tflite", **options)

    assert least < (tmp_path / "q.tflite").stat().st_size <= limit
    assert kl(tmp_path / "q.tflite") < 0.35 * kl(quantized(text=True, **INT4)[0])


def test_a_goal_widens_some_of_the_weights_and_its_recipe_does_so_again(bundle, texts):
    _, report, recipe = qtool.quantize(bundle, texts[0], goal={"kl": 0.01}, **INT4)
    again = qtool.quantize(bundle, texts[0], recipe=recipe).report
    assert (again["language"]["weights"], again["task"]) == (report["language"]["weights"], report["task"])
    assert report["task"]["figures"]["kl"] <= 0.01
    assert set(report["language"]["weights"]) == {"int4 in blocks of 32", "int8 per channel"}
    assert 0 < len(report["int4_operators"]) < report["operators"]["dynamic"]


@pytest.mark.parametrize("demand", [("--max-bytes", 1000), ("--goal", "kl=1e-9")])
def test_what_cannot_be_met_exits_with_1(cli, bundle, texts, tmp_path, demand):
    outcome = cli("quantize", bundle, "--calibration", texts[0], "--samples", 4, *demand, "-o", tmp_path / "q.litertlm")
    assert (outcome.code, list(tmp_path.iterdir())) == (1, [])
    assert "is out of reach" in outcome.err


@pytest.mark.parametrize("more", [{}, {"max_bytes": 190_000}], ids=["int4", "max-bytes"])
def test_a_separate_embedder_is_quantized_too(bundle_of, texts, kl, tmp_path, more):
    source = bundle_of(Layout(prefills=(4, 16), separate_embedder=True, tied=False), sentencepiece=True)
    qtool.quantize(source, texts[0], output=tmp_path / "q.litertlm", **INT4, **more)

    assert any(
        tensor.quantization
        for tensor in LanguageModel.of_bundle(tmp_path / "q.litertlm").embedders["embedder"].tensors()
    )
    assert kl(tmp_path / "q.litertlm", source) < 0.05


def test_a_rule_keeps_a_layer_float_and_the_rest_is_fitted_around_it(bundle, texts):
    model = qtool.quantize(bundle, texts[0], keep_float="down0", effort="best", samples=8, **INT4).model
    assert {tensor.dtype for tensor in model.tensors() if tensor.name == "down0"} == {"float32"}
    assert {tensor.dtype for tensor in model.tensors() if tensor.name == "down1"} == {"int4"}


def test_with_arrays_for_its_ports_a_bare_decoder_still_defaults_to_dynamic_range(bundle):
    model = qtool.load(bundle.with_name("model.tflite"))
    ports = model.signatures[0].inputs
    data = {name: np.zeros((2, *tensor.shape), tensor.dtype) for name, tensor in ports.items()}
    result = qtool.quantize(model, {model.signatures[0].key: data})
    assert result.report["settings"]["mode"] == "dynamic"
    assert any(op.kind == "STABLEHLO_COMPOSITE" for op in result.model.operators())


def test_the_summary_says_what_was_measured_and_on_what(cli, bundle, texts, tmp_path):
    fitted = cli("quantize", bundle, "--calibration", texts[0], "--samples", 8, "-o", tmp_path / "a.litertlm").out
    plain = cli("quantize", bundle, *FLAGS, "-o", tmp_path / "b.litertlm")
    assert "on 46 held-back tokens of your text" in fitted
    assert "accuracy is not measured" in plain.out
    assert "--self-calibrate" in plain.err


@pytest.mark.parametrize("form", [INT4, {"weights": "int4"}], ids=["blocks", "channels"])
def test_a_wide_layer_is_fitted_in_parts_nearly_as_well(quantized, bundle, texts, kl, tmp_path, monkeypatch, form):
    whole, rounded = (kl(quantized(text, **form)[0]) for text in (True, False))
    monkeypatch.setattr("qtool.workloads.hessians.tokens.MOST_COLUMNS", HIDDEN // 2)
    qtool.quantize(bundle, texts[0], output=tmp_path / "q.litertlm", threads=1, **form)
    in_parts = kl(tmp_path / "q.litertlm")
    assert whole != in_parts < 1.25 * whole < rounded
