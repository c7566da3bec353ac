"""Feeds samples to a session, carrying state from one to the next where the data asks for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from qtool.kernels import usable_cores
from qtool.model import Array, Model
from qtool.operators import Trait, has_trait

if TYPE_CHECKING:
    from qtool.data import SampleSet


class Runner(Protocol):
    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]: ...


def is_ordered(samples: SampleSet) -> bool:
    """Whether a sample's result depends on those before it."""
    return samples.sequence or bool(samples.feedback)


def usable_threads(model: Model, wanted: int | None) -> int:
    """One if the model draws random numbers, since each session has a generator of its own."""
    return 1 if any(has_trait(op, Trait.RANDOM) for op in model.operators()) else wanted or usable_cores()


def run_all(session: Runner, samples: Iterable[Sequence[Array]], sequence: bool) -> Iterator[list[Array]]:
    """Each sample's outputs. A session for which each call is costly has a method of this name."""
    if hasattr(session, "run_all"):
        yield from session.run_all(samples, sequence)
    else:
        yield from (session.run(sample, reset=not (index and sequence)) for index, sample in enumerate(samples))


def run_samples(session: Runner, samples: SampleSet, indices: Iterable[int] | None = None) -> Iterator[list[Array]]:
    """Each sample's outputs. Resource variables last as long as the session, so start a sequence on a new one."""
    indices = range(len(samples)) if indices is None else indices
    if not samples.feedback:
        yield from run_all(session, (list(samples[index]) for index in indices), samples.sequence)
        return
    outputs: list[Array] | None = None
    for index in indices:
        sample = list(samples[index])
        if outputs is not None:
            for output, position in samples.feedback:
                sample[position] = np.reshape(outputs[output], sample[position].shape)
        outputs = session.run(sample, reset=outputs is None or not samples.sequence)
        yield outputs
