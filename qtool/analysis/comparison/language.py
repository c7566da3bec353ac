"""Measures a quantized language model against its float original, on text."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from qtool import formats, kernels
from qtool.analysis.comparison.gates import Measurement
from qtool.analysis.model_file import ModelSource, identity_of
from qtool.data.token_inputs import takes_sentences
from qtool.errors import FileError, UsageError
from qtool.evaluation.latency import Timed, measure_latency
from qtool.formats.bundle import is_bundle
from qtool.formats.output import PathLike
from qtool.model import Model
from qtool.progress import Progress
from qtool.reports.results.compare import Findings
from qtool.reports.verdict import Evidence, judge
from qtool.targets import target_for
from qtool.workers import side_by_side
from qtool.workloads.language.decoding import Conversation, Engine
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.scoring import Scorer, step_milliseconds
from qtool.workloads.language.text import is_text, sources_of

# Each takes a step of both models, and so many tell the divergence to about a tenth. --samples asks for more.
_TOKENS = 1536
# Not from the user's text, since reports are committed and sent.
_PROMPTS = ("Once upon a time, there was", "The best way to learn a language is", "Water boils when")
_CONTINUED_TOKENS = 24


def is_for_text(sources: Sequence[ModelSource], data: Any, tokenizer: PathLike | None) -> bool:
    """Whether these are language models that are to run on text. Other models read text files as tables."""
    if any(map(is_bundle, sources)):
        return True
    if tokenizer is None and not is_text(data):
        return False
    lm = _open(sources[0], tokenizer)
    return not lm.fault or (tokenizer is not None and not takes_sentences(lm.model))


def refuse_for_text(**flags: Any) -> None:
    """Each keyword is a flag that makes no sense on text, with a true value if it was given."""
    for name in filter(flags.get, flags):
        flag = name.replace("_", "-")
        raise UsageError(f"A language model is compared on its logits, on LiteRT, so this --{flag} does not apply.")


def measure_on_text(
    sources: Sequence[ModelSource], data: Any, tokenizer: PathLike | None, passages: int | None, progress: Progress
) -> Measurement:
    """Nothing is traced through the tensors."""
    original, quantized = (_open(source, tokenizer) for source in sources)
    _require_alike(original, quantized)
    findings = _findings(original, quantized, data, passages, progress)
    return Measurement(identity_of(sources[0]), identity_of(sources[1]), {"samples": passages}, findings)


def _open(source: ModelSource, tokenizer: PathLike | None) -> LanguageModel:
    if is_bundle(source):
        return LanguageModel.of_bundle(source, tokenizer)
    return LanguageModel.of_model(source if isinstance(source, Model) else formats.load(source), tokenizer)


def _require_alike(original: LanguageModel, quantized: LanguageModel) -> None:
    before, after = original.decoder, quantized.decoder
    if before.vocabulary != after.vocabulary or after.context < before.passage_length:
        cause = (
            f"it has a vocabulary of {after.vocabulary:,} and a context of {after.context:,} tokens, "
            f"and {original.path} has {before.vocabulary:,} and {before.context:,}"
        )
        raise FileError(quantized.path, cause, "Compare it with the float model that it was made from.")
    if not quantized.reads_text_as(original):
        cause = f"its tokenizer or its start token differs from that of {original.path}, so it reads text as other ids"
        raise FileError(quantized.path, cause, "Compare it with the float bundle that it was made from.")
    if quantized.bundle:
        _ = quantized.tokenizer  # a --tokenizer is held to the bundle's own


def _findings(
    original: LanguageModel, quantized: LanguageModel, data: Any, count: int | None, progress: Progress
) -> Findings:
    reader = quantized if quantized.bundle and not original.bundle else original
    passages = reader.passages(sources_of(data), count * reader.decoder.passage_length if count else _TOKENS)
    scorer, both = Scorer(original.decoder), (original, quantized)
    with ExitStack() as stack:
        sides = [Conversation(Engine(lm, stack)) for lm in both]
        for done, passage in enumerate(passages):
            progress("Running both models", done, len(passages))
            starts = [side.engine.prompt_length(passage) for side in sides]
            streams = [
                itertools.islice(s.score(passage), max(starts) - at, None) for s, at in zip(sides, starts, strict=True)
            ]
            scorer.update(side_by_side(streams, kernels.thread_count()), passage[max(starts) + 1 :])
        before, after = map(step_milliseconds, sides)
        continuations = _continuations(reader, sides, progress)
    decode = Timed(quantized.model, quantized.decoder.decode_index)
    latency = measure_latency(decode, decode, target_for(None, "tflite"), None)
    digest = hashlib.sha256(passages.tobytes()).hexdigest()
    unmeasured = {each.role or "model" for lm in both for each in lm.models if not lm.runs_on_text(each)}
    return {
        "verdict": judge(Evidence(scorer.task, ())),
        "data": [{"signature": None, "samples": len(passages), "sha256": digest}],
        "samples": len(passages),
        "simulated": False,
        "sqnr_db": scorer.output()["sqnr_db"],
        "outputs": [scorer.output()],
        "task": scorer.task.report(),
        "latency": latency | {"ratio": round(after / before, 2), "float_ms": before, "quantized_ms": after},
        "language": {
            "judged_tokens": len(scorer.task.records),
            "tokens_per_second": {"float": round(1e3 / before, 1), "quantized": round(1e3 / after, 1)},
            "continuations": continuations,
            "unmeasured_sections": sorted(unmeasured),
        },
        "labels_sha256": None,
        "accuracy": None,
        "metric": None,
        "changed": [],
        "traces": [],
        "tensors": [],
        "blame": [],
    }


def _continuations(reader: LanguageModel, sides: list[Conversation], progress: Progress) -> list[dict[str, str]]:
    """What each model finds likeliest after a few words."""
    room, found = reader.decoder.passage_length // 2, []
    for done, words in enumerate(_PROMPTS):
        progress("Writing continuations", done, len(_PROMPTS))
        (ids,) = reader.with_start_tokens(np.array([[-1, *reader.tokenizer.encode(words)]]))
        prompt = np.array([token for token in ids[:room] if 0 <= token < reader.decoder.vocabulary] or [0])
        written = (side.write(prompt, min(_CONTINUED_TOKENS, room), lambda row: int(np.argmax(row))) for side in sides)
        found.append(
            {"prompt": words} | dict(zip(("float", "quantized"), map(reader.tokenizer.decode, written), strict=True))
        )
    return found
