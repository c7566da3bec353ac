"""Goals, sizes and broken results on text. They follow the rules that hold for every model."""

import pytest

import qtool
from qtool.model import ArrayBuffer
from qtool.search.text_space import TextSpace
from qtool.techniques.gptq.decoder import DecoderFit

QUICK = {"weights": "int4", "samples": 4, "threads": 1}


def test_a_size_takes_one_fit_since_its_draft_is_exact(bundle, texts, monkeypatch):
    """Matrices of one shape would share their scales in the file, if a draft gave them equal ones."""
    bare, drafts, fits = bundle.with_name("model.tflite"), [], []
    draft_size, run = TextSpace.draft_size, DecoderFit.run
    monkeypatch.setattr(TextSpace, "draft_size", lambda *given: drafts.append(draft_size(*given)) or drafts[-1])
    monkeypatch.setattr(DecoderFit, "run", lambda *given: fits.append(run(*given)))
    limit = qtool.quantize(bare, tokenizer=bare.parent).report["output"]["bytes"] - 10_000
    report = qtool.quantize(bare, texts[0], tokenizer=bare.parent, max_bytes=limit, **QUICK).report
    assert (len(fits), drafts[-1]) == (1, report["output"]["bytes"])
    assert limit - 5_000 < drafts[-1] <= limit


def test_a_size_is_not_spent_on_long_names_but_ports_keep_theirs(bundle, texts):
    model, path = qtool.load(bundle.with_name("model.tflite")), "exporter.Module/" * 20
    inner = [tensor for tensor in model.tensors() if tensor.name.endswith("/out")]
    for tensor in inner:
        tensor.name = path + tensor.name
    options = {**QUICK, "effort": "fast", "tokenizer": bundle.parent}
    result = qtool.quantize(model, texts[0], max_bytes=100_000, **options).model
    assert [t.name for t in result.tensors() if path in t.name] == [model.signatures[-1].outputs["logits"].name]


def test_a_goal_on_any_figure_widens_some_of_the_weights(bundle, texts):
    options = {**QUICK, "effort": "fast"}
    wanted = qtool.quantize(bundle, texts[0], **options).report["sqnr_db"] + 5
    report = qtool.quantize(bundle, texts[0], min_sqnr=wanted, **options).report
    assert report["sqnr_db"] >= wanted
    assert set(report["language"]["weights"]) == {"int4 per channel", "int8 per channel"}


def test_a_perplexity_below_the_float_models_is_refused_without_widening(bundle, texts):
    with pytest.raises(qtool.GateError, match=r"the float model itself has [\d.]+ on .* Ask for less\.$"):
        qtool.quantize(bundle, texts[0], goal={"perplexity": 1.01}, effort="fast", **QUICK)


def test_a_broken_result_is_written_only_if_that_is_allowed(bundle, texts, tmp_path):
    """One large weight leaves the rest of the table no code but zero."""
    model = qtool.load(bundle.with_name("model.tflite"))
    tables = [tensor for tensor in model.tensors() if tensor.name == "table"]
    values = 4 * tables[0].real()
    values[-1, 0] = 20 * abs(values).max()
    data = ArrayBuffer(values)
    for table in tables:
        table.data = data
    options = {**QUICK, "effort": "fast", "granularity": "per-tensor", "tokenizer": bundle.parent}
    with pytest.raises(qtool.GateError, match=r"is broken.*--weights int8"):
        qtool.quantize(model, texts[0], output=tmp_path / "q.tflite", **options)
    assert list(tmp_path.iterdir()) == []
    assert qtool.quantize(model, texts[0], allow_broken=True, **options).report["task"]["figures"]["kl"] > 0.7
