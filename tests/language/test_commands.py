"""`compare`, `inspect`, `check` and `explore` on bundles."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qtool
from qtool.runtime.litert import Program
from qtool.workloads.language import litert_lm
from tests.language.decoders import VOCABULARY, WORDS, Layout, words
from tests.support.builder import Builder


@pytest.fixture(scope="module")
def int4(bundle, tmp_path_factory):
    """The bundle, with its bare model beside it."""
    path = tmp_path_factory.mktemp("int4") / "model.litertlm"
    qtool.save(qtool.quantize(bundle, output=path, weights="int4", block_size=32).model, path.with_suffix(".tflite"))
    return path


def decoded(path, ids):
    """Log-probabilities after each token, by LiteRT's own signature runner."""
    step, rows = Interpreter(str(path)).get_signature_runner("decode"), []
    caches = {name: np.zeros(port["shape"], "f4") for name, port in step.get_input_details().items() if "kv" in name}
    for at, token in enumerate(ids):
        mask = np.where(np.arange(32) <= at, 0, -1e30).astype("f4").reshape(1, 1, 1, 32)
        caches = step(tokens=np.int32([[token]]), input_pos=np.int32([at]), mask=mask, **caches)
        logits = caches.pop("logits").ravel().astype("f8")
        rows.append(logits - np.log(np.exp(logits).sum()))
    return np.array(rows)


def test_the_figures_are_those_of_plain_decoding(cli, bundle, int4, tmp_path):
    (tmp_path / "one.txt").write_text(text := words(32, 5))
    ids, models = list(map(WORDS.index, text.split())), [path.with_suffix(".tflite") for path in (bundle, int4)]
    wanted, got = (decoded(path, ids)[8:-1] for path in models)

    report = cli("compare", *models, "--data", tmp_path / "one.txt", "--tokenizer", bundle.parent, "--json").report

    assert report["task"]["figures"] == pytest.approx(
        {
            "kl": (np.exp(wanted) * (wanted - got)).sum(1).mean(),
            "perplexity": np.exp(-got[np.arange(23), ids[9:]].mean()),
            "agreement": 100 * (wanted.argmax(1) == got.argmax(1)).mean(),
        },
        rel=0.02,
    )
    assert [output["name"] for output in report["outputs"]] == ["logits"]


def test_compare_gates_and_shows_speed_and_continuations(cli, bundle, int4, texts, tmp_path):
    arguments = ("compare", bundle, int4, "--data", texts[1], "--samples", 4, "--goal")
    documents = [word for kind in ("html", "markdown", "junit") for word in (f"--{kind}", tmp_path / kind)]
    passed, failed = cli(*arguments, "kl=1", *documents), cli(*arguments, "kl=0.0001", "--json")

    assert (passed.code, failed.code) == (0, 1)
    assert "tokens a second" in passed.out
    assert passed.out.count("\nAfter ") == len(failed.report["language"]["continuations"]) == 3
    assert all("kl" in (tmp_path / kind).read_text() for kind in ("html", "markdown", "junit"))


def test_exports_with_other_prefill_lengths_are_compared_token_for_token(bundle, bundle_of, texts):
    report = qtool.compare(bundle, bundle_of(Layout(prefills=(16,))), texts[1], samples=2)
    assert (report["task"]["figures"]["kl"], report["language"]["judged_tokens"]) == (0, 30)


def test_a_large_float_model_is_not_packed_a_second_time(bundle, int4, texts, monkeypatch):
    packed = qtool.compare(bundle, int4, texts[1], samples=2)["task"]["figures"]
    opened, session = set(), Program.session

    def noted(program, kernels):
        opened.add((any(tensor.quantization for tensor in program.model.tensors()), kernels))
        return session(program, kernels=kernels)

    monkeypatch.setattr(Program, "session", noted)
    monkeypatch.setattr("qtool.workloads.language.decoding._MOST_PACKED_BYTES", 0)
    assert qtool.compare(bundle, int4, texts[1], samples=2)["task"]["figures"] == pytest.approx(packed, rel=1e-3)
    assert opened == {(False, "builtin"), (True, "default")}


def test_inspect_lists_the_sections(cli, bundle_of):
    path = bundle_of(Layout(separate_embedder=True))
    report = cli("inspect", path, "--json").report
    assert [each["role"] for each in report["bundle"]["sections"] if each["role"]] == ["prefill_decode", "embedder"]
    assert report["language"] == {"vocabulary": VOCABULARY, "context": 32, "caches": 4}
    assert "LiteRT-LM bundle" in cli("inspect", path).out
    assert cli("inspect", "tensor", path, "down0", "--graph", 0, "--json").report["shape"] == [64, 128]


def test_check_loads_the_bundle(cli, int4):
    report = cli("check", int4, "--json").report
    assert (report["ok"], report["model"]) == (True, str(int4))
    assert ("LiteRT-LM" in report["loaded_on"]) == litert_lm.is_installed()


def test_explore_writes_a_bundle_for_each_form(cli, bundle, texts, tmp_path):
    data = ("--calibration", texts[0], "--test", texts[1], "--samples", 6)
    report = cli("explore", bundle, *data, "-o", tmp_path, "--json").report
    kl = {each["name"]: each["task"]["figures"]["kl"] for each in report["candidates"]}
    assert kl["dynamic"] < kl["int4-blocks"]
    assert {path.name for path in tmp_path.iterdir()} == {f"model.{name}.litertlm" for name in kl}


def test_the_task_also_judges_a_model_without_a_cache():
    builder = Builder()
    model = builder.model(builder.dense(builder.input((1, 32)), 50))
    (samples,) = builder.samples()
    figures = qtool.compare(model, qtool.quantize(model, weights="int4").model, samples, task="language")["task"][
        "figures"
    ]
    assert set(figures) == {"kl", "agreement"}
    assert 0 < figures["kl"] < 0.05
