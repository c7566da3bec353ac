"""Taking a decoder a layer at a time gives the logits that LiteRT gives for the whole of it."""

from contextlib import ExitStack

import numpy as np
import pytest

from qtool.workloads.language.decoding import Conversation, Engine
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.scoring import Reference
from qtool.workloads.language.stages import Stages
from tests.language.decoders import BLOCKS, VOCABULARY, Layout

LAYOUTS = {
    "usual": Layout(),
    "several prefills": Layout(prefills=(4, 16, 32)),
    "no prefill": Layout(prefills=()),
    "one long prefill": Layout(prefills=(32,)),
    "boolean mask": Layout(mask="bool", tokens="input_ids"),
    "no mask": Layout(mask=None),
    "separate embedder": Layout(separate_embedder=True),
    "capped logits": Layout(cap=3.0, tied=False),
    "caches paired by metadata": Layout(cache_suffix="_out"),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_it_equals_prefill_and_decode(bundle_of, monkeypatch, layout):
    monkeypatch.setattr("qtool.workloads.language.stages._LOGITS_AT_ONCE", 10 * VOCABULARY)
    lm = LanguageModel.of_bundle(bundle_of(layout))
    passages = np.random.default_rng(0).integers(VOCABULARY, size=(2, lm.decoder.passage_length), dtype=np.int32)
    with ExitStack() as stack:
        conversation = Conversation(Engine(lm, stack))
        reference = Reference(lm, passages, threads=2)
        for number, passage in enumerate(passages):
            decoded = np.array(list(conversation.score(passage)))
            assert len(decoded) >= 15
            np.testing.assert_allclose(list(reference.logits(number, slice(-1 - len(decoded), -1))), decoded, atol=1e-4)


def test_each_layer_comes_once_and_decode_does_only_what_prefill_leaves(bundle):
    lm = LanguageModel.of_bundle(bundle)
    stages = Stages(lm.decoder, {"ids": np.zeros((1, 8), np.int32)}, threads=1)
    names = [op.operand(1).name for op in stages.layers]
    decoded = [op.operand(1).name for op in stages.layers if op in lm.model.graphs[lm.decoder.decode_index].operators]
    assert len(names) == 7 * BLOCKS + 2
    assert decoded == ["q1", "o1", "gate1", "up1", "down1", "table"]
