"""LiteRT-LM, the runtime that applications load a bundle with."""

from __future__ import annotations

import importlib.util
import os
import shutil

from qtool.formats.files import scratch_folder
from qtool.formats.output import PathLike
from qtool.runtime import RunError

NAME = "litert-lm"
PROMPT = "The capital of France is"

_TOKENS = 12


def is_installed() -> bool:
    return importlib.util.find_spec("litert_lm") is not None


def continue_prompt(path: PathLike, shown_path: str, on_gpu: bool = False) -> str:
    """The likeliest few tokens after `PROMPT`. The GPU backend refuses a model that it cannot take whole."""
    import litert_lm

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    greedy = litert_lm.SamplerConfig(top_k=1)
    backend = litert_lm.Backend.GPU() if on_gpu else litert_lm.Backend.CPU(thread_count=1)
    options = {"apply_prompt_template": False, "sampler_config": greedy, "max_output_tokens": _TOKENS}
    with scratch_folder() as folder:  # it leaves packed weights there
        file = os.fspath(path)
        if not file.endswith(".litertlm"):  # it tells the format by the extension
            file = shutil.copyfile(path, str(folder / "model.litertlm"))
        try:
            with (
                litert_lm.Engine(file, backend, cache_dir=str(folder)) as engine,
                engine.create_session(**options) as session,
            ):
                session.run_prefill([PROMPT])
                return "".join(session.run_decode().texts)
        except (RuntimeError, UnicodeDecodeError) as error:
            cause = f"LiteRT-LM cannot run it{' on the GPU' * on_gpu} ({str(error).replace(file, 'it')})"
            raise RunError(shown_path, cause, "--debug shows all that it printed.") from None


def can_run(path: str) -> bool:
    try:
        continue_prompt(path, path)
    except RunError:
        return False
    return True
