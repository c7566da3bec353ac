"""A bundle needs the current LiteRT-LM, so nothing in it is spelled for older runtimes."""


def test_a_bundle_has_no_oldest_runtime(cli, bundle, tmp_path):
    out = tmp_path / "q.litertlm"
    assert "the current LiteRT-LM" in cli("quantize", bundle, "-o", out).out

    report = cli("inspect", out, "--json").report

    assert report["oldest_runtime"] is None
    assert {op["version"] for op in report["graphs"][0]["operators"] if op["type"] == "FULLY_CONNECTED"} == {12}


def test_a_bundle_takes_no_oldest_runtime(cli, bundle, tmp_path):
    outcome = cli("quantize", bundle, "-o", tmp_path / "q.litertlm", "--oldest-runtime", "litert-1.4")
    assert (outcome.code, "Leave out --oldest-runtime" in outcome.err) == (2, True)
