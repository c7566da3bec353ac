"""What a command has to say beside its result. Programs read the code, and people the message."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, TypedDict

from qtool.text import Redacted

Severity = Literal["warning", "note"]  # a note asks for no action, and is not among the `warnings`
Code = Literal[
    "arithmetic",  # values overflow or clip in run-op
    "baseline-differs",
    "column-order",  # of a table whose headings the model does not name
    "data",  # something in the samples or the labels was skipped or guessed
    "few-samples",
    "form-left-out",
    "hardly-smaller",
    "interface",  # the inputs, the outputs or their metadata are not what a caller may expect
    "misleading-name",
    "not-calibrated",
    "not-finite",
    "not-measured",
    "not-run",
    "outside-margin",  # what would help a fair result
    "plan",  # what planning had to change or could not do
    "poor",
    "runtime",  # what a runtime said, lacks or gets wrong
    "simulated",
    "slower",
    "task-flags",  # the outputs call for --task, --logits or --ignore-output
    "tied-scores",  # an 8-bit sigmoid returns 0 for most samples
    "weak-evidence",
]


class Diagnostic(TypedDict):
    code: Code
    severity: Severity
    message: str


class Diagnosed(TypedDict):
    warnings: list[str]
    diagnostics: list[Diagnostic]


def coded(code: Code, *messages: str | None, severity: Severity = "warning") -> list[Diagnostic]:
    """Lower layers return plain sentences, which get their code where a report collects them. None is skipped."""
    return [{"code": code, "severity": severity, "message": message} for message in messages if message]


def diagnosed(diagnostics: Iterable[Diagnostic] = ()) -> Diagnosed:
    """The two keys of a report, with each message once."""
    distinct = list({Redacted.whole(each["message"]): each for each in diagnostics}.values())
    return {"warnings": [each["message"] for each in distinct if each["severity"] != "note"], "diagnostics": distinct}


def without_data_paths(diagnostics: list[Diagnostic], *sources: object) -> list[Diagnostic]:
    """For a report that may be committed or sent."""
    from qtool.data.inventory import without_paths

    messages = without_paths((each["message"] for each in diagnostics), *sources)
    return [{**each, "message": message} for each, message in zip(diagnostics, messages, strict=True)]
