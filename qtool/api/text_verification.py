"""Writes a language model, and makes sure that it works before it gets its name."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from qtool.api.verify import Verification, verify
from qtool.formats.bundle import Bundle, Section, write_bundle
from qtool.formats.files import scratch_folder, write_scratch
from qtool.model import Model
from qtool.options.settings import Settings
from qtool.runtime import RunError
from qtool.targets.target import Target
from qtool.workloads.language import litert_lm
from qtool.workloads.language.language_model import LanguageModel


def write_sections(
    models: Mapping[Section, Model], bundle: Bundle | None, path: Path, settings: Settings
) -> Verification:
    """Each model is verified as a file of its own. The bundle's other sections keep their bytes."""
    with scratch_folder() as folder:
        files = {section: folder / f"{number}.tflite" if bundle else path for number, section in enumerate(models)}
        verifications = [
            verify(model, write_scratch(model, files[section]), settings, None) for section, model in models.items()
        ]
        if bundle:
            with path.open("wb") as stream:
                write_bundle(bundle, files, stream)
    warnings = [warning for verification in verifications for warning in verification.warnings]
    return verifications[0]._replace(size=path.stat().st_size, warnings=warnings)


def prove_bundle(original: LanguageModel, verification: Verification, path: Path) -> Verification:
    """On LiteRT-LM, if that is installed. A refusal counts only if the float bundle runs there."""
    if not (original.bundle and litert_lm.is_installed()):
        return verification
    try:
        text = litert_lm.continue_prompt(path, original.path)
    except RunError as error:
        if litert_lm.can_run(original.path):
            raise RunError(original.path, f"the quantized bundle does not work: {error.cause}", error.remedy) from None
        warning = "LiteRT-LM runs neither the float bundle nor the result on this CPU, so that is not proved."
        return verification._replace(warnings=[*verification.warnings, warning])
    return verification._replace(method="run", runtime=litert_lm.NAME, continuation=text)


def prove_on_gpu(original: LanguageModel, verification: Verification, path: Path, target: Target) -> Verification:
    """For a bundle that LiteRT-LM has run on the CPU. Rounding may part the two texts, but hardly at once."""
    runtime, expected = target.runtime, verification.continuation
    if expected is None or not (runtime and runtime.is_gpu and runtime.is_installed()):
        return verification
    text = litert_lm.continue_prompt(path, original.path, on_gpu=True)
    if text.split()[:1] != expected.split()[:1]:
        warning = f"It is not proved on the GPU, where LiteRT-LM writes {text!r}, against {expected!r} on the CPU."
        return verification._replace(warnings=[*verification.warnings, warning])
    return verification._replace(runtime=runtime.name, continuation=text)
