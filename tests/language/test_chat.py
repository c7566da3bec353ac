"""Text reaches the model as an application would send it."""

import json

import numpy as np
import pytest

import qtool
from qtool.workloads.language.language_model import LanguageModel
from tests.language.decoders import WORDS, Layout, words

USER, MODEL, END = WORDS[-3:]
LOOP = "{%% for m in messages %%}{{ '%s' if m.role == 'user' else '%s' }} %s %s {%% endfor %%}"
JINJA = LOOP % (USER, MODEL, "{{ m.content }}", END)
TEMPLATES = {
    "jinja": f'jinja_prompt_template: "{JINJA}"',
    "parts": f'jinja_prompt_template: "{LOOP % (USER, MODEL, "{{ m.content[0].text }}", END)}"',
    "affixes": f'prompt_templates {{ user {{ prefix: "{USER} " suffix: " {END} " }} '
    f'model {{ prefix: "{MODEL} " suffix: " {END} " }} }}',
}
QUESTION, ANSWER = words(20, 0), words(40, 1)
MESSAGES = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": [{"text": ANSWER}]}]
RECORDS = [
    {"messages": MESSAGES},
    MESSAGES,
    {"Conversations": [{"from": "Human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
    {"prompt": QUESTION, "response": ANSWER},
]


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_conversations_go_through_the_template(bundle_of, tmp_path, template):
    lm = LanguageModel.of_bundle(bundle_of(Layout(), template=template))
    (tmp_path / "spelled.txt").write_text(f"{USER} {QUESTION} {END} {MODEL} {ANSWER} {END}")
    expected = lm.passages([tmp_path / "spelled.txt"], 64)
    for record in RECORDS:
        (tmp_path / "chat.jsonl").write_text(json.dumps(record))
        np.testing.assert_array_equal(lm.passages([tmp_path / "chat.jsonl"], 64), expected)


def test_some_plain_text_is_put_into_the_template_once(bundle_of):
    lm = LanguageModel.of_bundle(bundle_of(Layout(), template=TEMPLATES["jinja"]))
    plain = np.tile(np.arange(10, 42), (4, 1))

    used = lm.as_used(plain)

    np.testing.assert_array_equal(used[[0, 1, 3]], plain[:3])
    assert [WORDS[token] for token in used[2]] == ["<s>", USER, *WORDS[11:20], END, MODEL, *WORDS[20:39]]
    np.testing.assert_array_equal(lm.as_used(used[::-1]), used[::-1])


@pytest.mark.parametrize(
    ("source", "reason"),
    [("{{ raise_exception('roles must alternate') }}", "roles must alternate"), ("{% odd %}", "unknown tag")],
)
def test_a_template_that_fails_stops_only_conversations(bundle_of, texts, tmp_path, source, reason):
    lm = LanguageModel.of_bundle(bundle_of(Layout(), template=f'jinja_prompt_template: "{source}"'))
    (tmp_path / "chat.jsonl").write_text(f"{json.dumps(QUESTION)}\n{json.dumps(RECORDS[0])}")
    with pytest.raises(qtool.FileError, match=rf"chat\.jsonl.*conversation 2 .*{reason}"):
        lm.passages([tmp_path / "chat.jsonl"], 64)
    plain = lm.passages([texts[0]], 128)
    np.testing.assert_array_equal(lm.as_used(plain), plain)
