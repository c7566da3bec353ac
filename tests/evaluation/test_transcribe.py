import numpy as np
import pytest

import qtool
from qtool.evaluation.tasks import start_task
from qtool.evaluation.tasks.task import TaskOptions
from qtool.evaluation.tasks.transcribe import looks_like_ctc
from tests.support.builder import Builder

CLASSES, STEPS = 12, 24
RANDOM = np.random.default_rng(0)


def logits(path, blank=0):
    """A dot is the blank, and the letters a to j are the classes from 1 on."""
    classes = [blank if step == "." else ord(step) - ord("a") + 1 for step in path.ljust(STEPS, ".")]
    return np.float32(6 * np.eye(CLASSES)[classes])[None]


def lines(count):
    paths = ("".join(RANDOM.choice(list("abcdefghij" + "." * 15), STEPS)) for _ in range(count))
    return np.float32([logits(path)[0] + RANDOM.normal(size=(STEPS, CLASSES)) for path in paths])


def reader(noise=0.0, layout=None):
    b = Builder()
    weights = np.eye(CLASSES) + noise * b.weights(CLASSES, CLASSES)
    scores = b.dense(b.input((1, STEPS, CLASSES)), CLASSES, weights=weights, bias=np.zeros(CLASSES))
    return b.model(b.op(layout[0], [scores, layout[1]], layout[2]) if layout else scores)


@pytest.mark.parametrize("steps_first", [False, True])
@pytest.mark.parametrize("blank", [0, CLASSES - 1])
@pytest.mark.parametrize(
    ("path", "characters"),
    [("a.b.cc.c", 100), (".aabc..cc", 100), ("a.b.cccc", 75), ("a.d.cc.c", 75), ("a.b.cc.c.e.e", 50), ("", 0)],
)
def test_texts_are_compared_and_not_steps(path, characters, blank, steps_first):
    task = start_task(TaskOptions("transcribe"), reader().graphs[0])
    task.update(*([logits(each, blank).swapaxes(0, int(steps_first))] for each in ("a.b.cc.c", path)))
    assert task.result() == {"characters": characters, "texts": 100 * (characters == 100)}


def test_an_edit_counts_once_in_a_text_that_repeats_itself():
    task = start_task(TaskOptions("transcribe"), reader().graphs[0])
    task.update([logits("a." * 8)], [logits("a.a.a.b.a.a.a.a")], None)
    assert task.result()["characters"] == 87.5


def test_chosen_classes_are_no_scores():
    b = Builder()
    model = b.model(b.op("ARG_MAX", [b.input((1, STEPS, CLASSES)), [2]], (1, STEPS), "int32", output_type="int32"))
    with pytest.raises(qtool.UsageError, match="a score for each step"):
        qtool.compare(model, model, lines(4), task="transcribe")


def test_only_brief_characters_among_blanks_look_like_it():
    graph = reader().graphs[0]
    assert looks_like_ctc(graph, graph.outputs[0], list(lines(4)[:, None]))
    for path in ("aaaaa.bbbbbb..cccccc", "abcbcdc....efefgh", "abcdefghij" * 2 + "abcd", "a..a..a..a", ""):
        assert not looks_like_ctc(graph, graph.outputs[0], [logits(path)] * 4)


@pytest.mark.parametrize("layout", [("TRANSPOSE", [0, 2, 1], (1, CLASSES, STEPS)), ("RESHAPE", [-1, 12], (STEPS, 12))])
def test_other_layouts_give_the_same_figures(layout):
    data = lines(16)
    reports = [
        qtool.compare(reader(0, each), reader(0.8, each), data, task="transcribe", tensor_samples=0)
        for each in (None, layout)
    ]
    assert reports[0]["task"] == reports[1]["task"]
    assert reports[0]["task"]["figures"]["characters"] < 99


def test_both_commands_recognize_it_and_see_a_loss():
    data = lines(96)
    report = qtool.quantize(reader(), data).report
    spoiled = qtool.compare(reader(), reader(noise=0.8), data, goal={"characters": 99}, tensor_samples=0)

    assert (report["task"]["name"], report["verdict"]["grade"]) == ("transcribe", "good")
    assert (spoiled["ok"], spoiled["verdict"]["grade"]) == (False, "poor")


def test_the_estimated_loss_grows_with_an_error_that_changes_few_texts():
    data = lines(32)
    losses = [
        qtool.compare(reader(), reader(noise), data, tensor_samples=0)["task"]["loss"] for noise in (0, 0.01, 0.1)
    ]
    assert 0 == losses[0] < losses[1] < losses[2] < 0.02


def test_a_model_that_reads_nothing_is_no_evidence():
    silence = np.repeat(logits(""), 8, axis=0)
    assert qtool.compare(reader(), reader(), silence, task="transcribe")["verdict"]["grade"] == "unknown"
