"""Text that a model writes itself, for calibration without data."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

from qtool.model import Array
from qtool.progress import Progress
from qtool.workers import share_out
from qtool.workloads.language.decoding import Conversation, Engine
from qtool.workloads.language.language_model import LanguageModel


def sample_passages(lm: LanguageModel, tokens: int, threads: int, progress: Progress) -> Array:
    """Each passage opens with a token drawn from the whole vocabulary, so that their subjects differ.

    Each has a seed of its own, so the text is the same on any number of threads.
    """
    length, vocabulary = lm.decoder.passage_length, min(lm.decoder.vocabulary, lm.tokenizer.size)
    count = max(tokens // length, 1)
    passages = lm.with_start_tokens(np.random.default_rng(0).integers(vocabulary, size=(count, length)))
    done = itertools.count(1)

    def work(numbers: Iterator[int]) -> None:
        conversation = Conversation(engine)
        for number in numbers:
            draw = partial(_draw, random=np.random.default_rng(number))
            passages[number, 2:] = conversation.write(passages[number, :2], length - 2, draw)
            progress("Writing text", next(done), count)

    progress("Writing text", 0, count)
    with ExitStack() as stack:
        engine = Engine(lm, stack)
        share_out(work, range(count), threads)
    return passages


def _draw(logits: Array, random: np.random.Generator) -> int:
    """At a temperature of 1, since calibration needs the model's whole range and not its best prose."""
    cumulative = np.cumsum(np.exp(logits - logits.max()), dtype=np.float64)
    return min(int(np.searchsorted(cumulative, random.random() * cumulative[-1])), len(logits) - 1)
