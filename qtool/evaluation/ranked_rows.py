"""Compares the rows that a top-k or a suppression returns as sets, since rows of like score change places."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from qtool.evaluation.metric import Outputs
from qtool.model import Array, Graph, Tensor
from qtool.transforms.joins import head_of


def ranked_outputs(graph: Graph) -> dict[int, int]:
    """The axis of the rows, for the position of each output that comes from a ranking."""
    if not any(op.kind.startswith(("TOPK", "NON_MAX")) for op in graph.operators):
        return {}
    has_batch: dict[Tensor, bool] = {}
    for op in head_of(graph):
        if op.kind.startswith(("TOPK", "NON_MAX")):
            has_batch |= dict.fromkeys(op.outputs, op.kind == "TOPK_V2" and len(op.operand(0).shape) > 1)
        elif ranked := [has_batch[tensor] for tensor in op.operands if tensor in has_batch]:
            has_batch |= dict.fromkeys(op.outputs, any(ranked))
    return {
        at: int(len(shape) > 2 or (len(shape) == 2 and (shape[0] == 1 or has_batch[tensor])))
        for at, tensor in enumerate(graph.outputs)
        if tensor in has_batch and (shape := tensor.declared_shape)
    }


def as_sets(reference: Outputs, actual: Outputs, axes: Mapping[int, int]) -> tuple[Outputs, Outputs]:
    """Puts each of the float model's rows beside its nearest. `axes` is from `ranked_outputs`.

    The scores stay as they are. The rest of a row is multiplied by its score's lead over the last row's, because
    chance decides which rows make the end of the list.
    """
    shapes = {at: reference[at].shape[: axis + 1] for at, axis in axes.items() if reference[at].ndim > axis}
    shapes = {at: shape for at, shape in shapes.items() if actual[at].ndim == reference[at].ndim}
    reference, actual = list(reference), list(actual)
    for shape in set(shapes.values()):
        group, axis = [at for at in shapes if shapes[at] == shape], len(shape) - 1
        tables = [[_as_table(side[at], axis) for at in group] for side in (reference, actual)]
        sizes = [[(table.shape[0], table.shape[2]) for table in side] for side in tables]
        if sizes[0] != sizes[1] or len({table.shape[1] for table in tables[1]}) > 1:
            continue
        rows = max(side[0].shape[1] for side in tables)
        wanted, got = (_padded(np.concatenate(side, -1), rows) for side in tables)
        if rows and np.isfinite(wanted).all() and np.isfinite(got).all() and all(map(_match, wanted, got)):
            ends = np.cumsum([width for _, width in sizes[0]])[:-1]
            for side, table in ((reference, wanted), (actual, got)):
                for at, columns in zip(group, np.split(table, ends, -1), strict=True):
                    side[at] = columns.reshape(*shape[:axis], rows, *side[at].shape[axis + 1 :])
    return reference, actual


def _as_table(values: Array, axis: int) -> Array:
    """[batch, rows, columns]"""
    batch, rows, *columns = values.shape if axis else (1, *values.shape)
    return values.reshape(batch, rows, int(np.prod(columns))).astype(np.float32)


def _padded(tables: Array, rows: int) -> Array:
    """A list of open length gets rows of zeros, as one of fixed length has."""
    return np.pad(tables, ((0, 0), (0, rows - tables.shape[1]), (0, 0)))


def _match(wanted: Array, got: Array) -> bool:
    """Edits both tables. False if they are not sorted by any column."""
    if (score := _score_column(wanted if wanted.any() else got)) is None:
        return not (wanted.any() or got.any())
    first, second = (table / (np.abs(wanted).max(0) + 1e-20) for table in (wanted.astype(float), got.astype(float)))
    distances = np.square(second).sum(1) - 2 * first @ second.T  # less what is the same for all of a row
    order = []
    for row in distances:  # the best rows choose first
        order.append(int(row.argmin()))
        distances[:, order[-1]] = np.inf
    weights = np.tile((wanted[:, score] - wanted[-1, score] * (len(wanted) > 1))[:, None], wanted.shape[1])
    weights[:, score] = 1
    wanted[:], got[:] = wanted * weights, got[order] * weights
    return True


def _score_column(table: Array) -> int | None:
    """In a short list other columns may fall by chance. Scores are seldom whole or above 1, and follow the boxes."""
    falling = np.flatnonzero((np.diff(table, axis=0) <= 0).all(0) & (table != table.round()).any(0))
    return max(falling.tolist(), key=lambda at: (np.abs(table[:, at]).max() <= 1, at), default=None)
