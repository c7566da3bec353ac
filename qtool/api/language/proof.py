"""Writes the result, and makes sure that it works before it gets its name."""

from __future__ import annotations

import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool import formats
from qtool.api.verify import Proof, verify
from qtool.formats.bundle import write_bundle
from qtool.plan.sections import ModelPlans
from qtool.progress import Progress
from qtool.runtime import RunError
from qtool.targets.target import Target
from qtool.workloads.language import litert_lm
from qtool.workloads.language.decoding import Conversation, Engine
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.scoring import Reference, Scores, score, step_milliseconds

_TRIED_TOKENS = 16  # decoded without text, to see that it runs and how fast


class Written(NamedTuple):
    lm: LanguageModel
    proof: Proof
    scores: Scores | None = None
    step_ms: float | None = None
    continuation: str | None = None  # of LiteRT-LM's prompt


def write_and_run(plans: ModelPlans, path: Path, reference: Reference | None, progress: Progress) -> Written:
    progress("Writing", 0, 1)
    models, bundle = plans.rewritten(), plans.lm.bundle
    with tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True) as folder:
        files, proofs = {section: Path(folder, f"{number}.tflite") for number, section in enumerate(models)}, []
        for section, model in models.items():
            with files[section].open("wb") as stream:
                formats.write(model, stream, model.format)
            proofs.append(verify(model, files[section], plans.settings, None))
        if bundle:
            with path.open("wb") as stream:
                write_bundle(bundle, files, stream)
        else:
            shutil.copyfile(next(iter(files.values())), path)
    warnings = [warning for proof in proofs for warning in proof.warnings]
    written = Written(plans.lm.with_models(models), proofs[0]._replace(size=path.stat().st_size, warnings=warnings))
    return written if written.lm.fault else _run(written, reference, progress)


def _run(written: Written, reference: Reference | None, progress: Progress) -> Written:
    lm, decoder = written.lm, written.lm.decoder
    with ExitStack() as stack:
        conversation = Conversation(Engine(lm, stack))
        scores = score(conversation, reference, progress) if reference else None
        ids = np.arange(min(decoder.chunk + _TRIED_TOKENS, decoder.context)) % decoder.vocabulary
        list(conversation.score(ids))
    proof = written.proof._replace(method="run", runtime=written.proof.runtime or "litert")
    return Written(lm, proof, scores, step_milliseconds(conversation))


def prove_bundle(original: LanguageModel, written: Written, path: Path) -> Written:
    """On LiteRT-LM, if that is installed. A refusal counts only if the float bundle runs there."""
    if not (original.bundle and litert_lm.is_installed()):
        return written
    try:
        text = litert_lm.continue_prompt(path, original.path)
    except RunError as error:
        if litert_lm.can_run(original.path):
            raise RunError(original.path, f"the quantized bundle does not work: {error.cause}", error.remedy) from None
        warning = "LiteRT-LM runs neither the float bundle nor the result on this CPU, so that is not proved."
        return written._replace(proof=written.proof._replace(warnings=[*written.proof.warnings, warning]))
    return written._replace(proof=written.proof._replace(method="run", runtime=litert_lm.NAME), continuation=text)


def prove_on_gpu(written: Written, path: Path, target: Target) -> Written:
    """For a bundle that LiteRT-LM has run on the CPU. Rounding may part the two texts, but hardly at once."""
    runtime, expected = target.runtime, written.continuation
    if expected is None or not (runtime and runtime.is_gpu and runtime.is_installed()):
        return written
    text = litert_lm.continue_prompt(path, written.lm.path, on_gpu=True)
    if text.split()[:1] != expected.split()[:1]:
        warning = f"It is not proved on the GPU, where LiteRT-LM writes {text!r}, against {expected!r} on the CPU."
        return written._replace(proof=written.proof._replace(warnings=[*written.proof.warnings, warning]))
    return written._replace(proof=written.proof._replace(runtime=runtime.name), continuation=text)
