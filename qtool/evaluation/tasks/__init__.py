"""One metric for each kind of job that a model does. Importing this costs nothing, as for the targets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qtool.lazy import Registry

if TYPE_CHECKING:
    from qtool.evaluation.tasks.task import Task, TaskOptions
    from qtool.model import Graph

TASKS: Registry[type[Task]] = Registry(
    "--task",
    {
        "classify": "qtool.evaluation.tasks.classify:Classify",
        "detect": "qtool.evaluation.tasks.detect:Detect",
        "segment": "qtool.evaluation.tasks.segment:Segment",
        "landmarks": "qtool.evaluation.tasks.landmarks:Landmarks",
        "transcribe": "qtool.evaluation.tasks.transcribe:Transcribe",
        "embed": "qtool.evaluation.tasks.embed:Embed",
        "image": "qtool.evaluation.tasks.image:Picture",
        "regress": "qtool.evaluation.tasks.regress:Regress",
        "language": "qtool.evaluation.tasks.language:Language",
    },
)


def start_task(options: TaskOptions, graph: Graph) -> Task | None:
    """A new metric for this graph of the float model."""
    return TASKS[options.name](graph, options) if options.name else None
