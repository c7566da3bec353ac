import functools

import pytest

from tests.language.decoders import Layout, words, write_bundle


@pytest.fixture(scope="session")
def bundle_of(tmp_path_factory):
    """Builds each layout's bundle once. Its bare model and its tokenizer lie beside it."""
    for name in ("jinja2", "litert_lm_builder", "tokenizers", "sentencepiece"):
        pytest.importorskip(name, reason="needs the extra lm")
    return functools.cache(lambda layout, **more: write_bundle(tmp_path_factory.mktemp("bundle"), layout, **more))


@pytest.fixture(scope="session")
def bundle(bundle_of):
    return bundle_of(Layout())


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """One to calibrate on, and another to test on."""
    folder = tmp_path_factory.mktemp("texts")
    for seed, name in enumerate(("notes.txt", "test.txt")):
        (folder / name).write_text(words(1600, seed))
    return folder / "notes.txt", folder / "test.txt"
