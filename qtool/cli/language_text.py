"""What `quantize` and `compare` print about a language model."""

from __future__ import annotations

import itertools
import textwrap
from typing import TYPE_CHECKING

import click

from qtool.cli.output import printable, runtimes_in_words, size_in_words

if TYPE_CHECKING:
    from qtool.reports.results.compare import TextReport
    from qtool.reports.results.quantize import QuantizeReport, Section

_PROOFS = {
    "litert-lm": "run on LiteRT and LiteRT-LM",
    "gpu": "run on LiteRT's CPU kernels, then tried on the GPU",
    "litert": "run on LiteRT",
    "loaded": "loaded on LiteRT, but not run",
    "validated": "validated and read back, but not run",
}
_COLUMN = 37  # two of them fit a terminal of 80


def show_quantized(report: QuantizeReport, verdict: list[str], more: list[str]) -> None:
    """`more` lists the operators that were left wider."""
    settings, language = report["settings"], report["language"]
    lines = [
        f"Wrote {report['output']['path']} ({settings['mode']}, for {settings['target']})",
        *verdict,
        f"  Size       {size_in_words(report)}",
    ]
    if total := sum(language["weights"].values()):
        shares = (f"{count / total:.1%} {form}" for form, count in language["weights"].items())
        lines.append(f"  Weights    {', '.join(shares)}")
    if len(language["sections"]) > 1:
        lines += map(_section, language["sections"])
    source = "text that the model wrote" if language["text"] == "own" else "your text"
    if language["fitted_tokens"]:
        lines.append(f"  Fitted     on {language['fitted_tokens']:,} tokens of {source}")
    if task := report["task"]:
        assert task["float_figures"]
        figures, kind = task["figures"], "held-back" if report["samples"]["held_back"] else "calibration"
        lines += [
            f"  Task       language: KL {figures['kl']:.3f}, the same next token {figures['agreement']:.0f}% of the "
            f"time, perplexity {task['float_figures']['perplexity']:.1f} -> {figures['perplexity']:.1f}",
            f"             on {language['judged_tokens']:,} {kind} tokens of {source}; other text may fare worse",
        ]
    if milliseconds := report["latency"]["quantized_ms"]:
        lines.append(f"  Decoding   {1e3 / milliseconds:,.0f} tokens a second with a short cache, on one thread here")
    proof = _PROOFS[report["proved_on"] or report["proof"]]
    lines.append(f"  Proof      {proof}{'' if task else '; accuracy is not measured'}")
    if runtimes := "the current LiteRT-LM" if report["output"]["format"] == "litertlm" else runtimes_in_words(report):
        lines.append(f"  Runtime    {runtimes}")
    if language["continuation"]:
        lines.append(f"  It wrote   {language['continuation']!r}")
    click.echo("\n".join(map(printable, lines + more)))


def _section(section: Section) -> str:
    unchanged = "already quantized, left as it is" if section["already_quantized"] else "no quantized weights"
    weights = ", ".join(section["weights"]) or unchanged
    return f"  Section    {section['role']}: {weights}{'' if section['measured'] else '; not measured'}"


def show_continuations(language: TextReport) -> None:
    if unmeasured := language["unmeasured_sections"]:
        click.echo(printable(f"\nNot measured, since text does not reach them: {', '.join(unmeasured)}"))
    speed = language["tokens_per_second"]
    rates = f"{speed['float']:,.0f} -> {speed['quantized']:,.0f}"
    click.echo(f"\nDecoding: {rates} tokens a second with a short cache, on one thread")
    for sample in language["continuations"]:
        click.echo(f"\nAfter {printable(repr(sample['prompt']))}")
        columns = [[side, *textwrap.wrap(printable(" ".join(sample[side].split())), _COLUMN)] for side in speed]
        for row, (left, right) in enumerate(itertools.zip_longest(*columns, fillvalue="")):
            click.secho(f"  {left:{_COLUMN}} | {right}", dim=not row)
