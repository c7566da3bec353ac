"""Conversations as data sets hold them, and as a bundle's chat template spells them for its model."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qtool.data.tokenizer import Tokenizer
from qtool.formats.bundle import needs_extra
from qtool.model import Array


class Turn(NamedTuple):
    role: str
    content: str


Template = Callable[[Sequence[Turn]], str]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_FIELDS = {
    "system": ("system",),
    "user": ("instruction", "input", "context", "prompt", "question"),
    "assistant": ("output", "response", "completion", "answer"),
}
_TODAY = datetime.date(2025, 1, 1)  # some templates tell the date, and the same text must give the same bytes
_ONE_IN = 4  # passages of plain text; the rest keep the fit true for prompts without a template


class TemplateRefusal(Exception):
    """Holds the template's own reason."""


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(key.lower() in ("role", "from") for key in value)


def turns_of(record: Any, text_of: Callable[[Any], str]) -> list[Turn]:
    """Of a list of messages, a record that holds one, or a record of a prompt and its answer. Else there are none."""
    if isinstance(record, list) and all(map(is_message, record)):
        roles = (str(fields.get("role") or fields.get("from")).lower() for fields in map(_lowered, record))
        return [Turn(_ROLES.get(role, role), text_of(each)) for role, each in zip(roles, record, strict=True)]
    fields = _lowered(record) if isinstance(record, dict) else {}
    turns = [Turn(role, text_of([fields.get(key) for key in keys])) for role, keys in _FIELDS.items()]
    system, user, assistant = ([turn] if turn.content else [] for turn in turns)
    if messages := fields.get("messages") or fields.get("conversations"):
        listed = turns_of(messages, text_of)
        return system + listed if listed else []
    return system + user + assistant if user and assistant else []


def _lowered(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in record.items()}


def template_of(metadata: Any, tokenizer: Tokenizer) -> Template | None:
    """From a bundle's LlmMetadata. Older ones give a prefix and a suffix for each role."""
    if source := metadata.jinja_prompt_template:
        stops = (token for stop in metadata.stop_tokens for token in stop.token_ids.ids if 0 <= token < tokenizer.size)
        end = next(map(tokenizer.piece_of, stops), None) or ""
        return lambda turns: _rendered(source, turns, end)
    if not metadata.HasField("prompt_templates"):
        return None
    given = metadata.prompt_templates

    def spelled(turn: Turn) -> str:
        affixes = {"assistant": given.model, "system": given.system}.get(turn.role, given.user)
        return f"{affixes.prefix}{turn.content}{affixes.suffix}"

    return lambda turns: "".join(map(spelled, turns))


def _rendered(source: str, turns: Sequence[Turn], end: str) -> str:
    """Most templates take a message's content as a string, and some only as a list of parts."""
    template, reason = _compiled(source), "it leaves out the text"
    for shaped in (lambda text: text, lambda text: [{"type": "text", "text": text}]):
        messages = [{"role": role, "content": shaped(content)} for role, content in turns]
        try:  # the start token is put ahead of each passage instead
            text = template(messages=messages, bos_token="", eos_token=end, add_generation_prompt=False)
        except TemplateRefusal:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            reason = str(error)
            continue
        # Of an answer, a template may drop the reasoning.
        if all(turn.content.strip() in text for turn in turns if turn.role == "user"):
            return text
    raise TemplateRefusal(reason)


@cache
def _compiled(source: str) -> Callable[..., str]:
    with needs_extra("A chat template"):
        import jinja2.sandbox

    def refuse(reason: str) -> None:
        raise TemplateRefusal(reason)

    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "extensions": ["jinja2.ext.loopcontrols"]}
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(**options)
    try:
        return environment.from_string(source, {"raise_exception": refuse, "strftime_now": _TODAY.strftime}).render
    except jinja2.TemplateError as error:
        raise TemplateRefusal(str(error)) from None


def with_some_as_chats(passages: Array, template: Template, tokenizer: Tokenizer, start: int | None) -> Array:
    """Some passages become a question and its answer, so that the fit also sees the template's own tokens.

    Text that is already in the template stays as it is, and so does any for which the template fails or leaves no room.
    """
    question, answer = "QUESTION", "ANSWER"
    try:
        opening, _, rest = template([Turn("user", question), Turn("assistant", answer)]).partition(question)
    except TemplateRefusal:
        return passages
    between = rest.partition(answer)[0]
    ahead, middle, length = tokenizer.encode(opening), tokenizer.encode(between), passages.shape[1]
    if start is not None and ahead[:1] != [start]:
        ahead = [start, *ahead]
    if not between.strip() or 2 * len(ahead + middle) > length or _occurs(middle, passages):
        return passages
    chats, asked = passages.copy(), 1 + (length - len(ahead + middle)) // 3
    for row in chats[_ONE_IN - 2 :: _ONE_IN]:
        row[:] = [*ahead, *row[1:asked], *middle, *row[asked:]][:length]
    return chats


def _occurs(tokens: list[int], passages: Array) -> bool:
    windows = np.lib.stride_tricks.sliding_window_view(passages[:, 1:], len(tokens), axis=1)
    return bool((windows == tokens).all(axis=2).any())
