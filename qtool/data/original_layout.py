"""Data for a converted model is read in the layout of its ONNX original, or in the new one if only that fits."""

from __future__ import annotations

from collections.abc import Callable

from qtool.data.frames import image_layout
from qtool.data.ports import Entry, Port, Shape
from qtool.data.sources import Row, Source
from qtool.model import Array


class _MovedPort(Port):
    """An input as the original had it."""

    def __init__(self, converted: Port, shape: Shape, axes: tuple[int, ...]) -> None:
        super().__init__(converted.tensor, converted.names, shape, converted.is_state, converted.takes_nan)
        self._converted, self._axes = converted, axes

    def takes(self, shape: Shape) -> bool:
        return super().takes(shape) or self._converted.takes(shape)

    def moved(self, values: Array) -> Array:
        if shape := self.fit(values.shape):
            return values.reshape(shape).transpose(self._axes)
        if (shape := self.fit_row(values.shape)) and self._axes[0] == 0:
            return values.reshape(1, *shape).transpose(self._axes).squeeze(0)
        return values


def open_in_original_layout(entry: Entry, open_source: Callable[[Entry], Source]) -> Source:
    """The rows are in the converted model's layout."""
    originals = entry.model.conversion.inputs if entry.model.conversion else {}
    moved = {
        port: _MovedPort(port, known.shape, known.axes)
        for port in entry.ports
        if (known := originals.get(port.tensor.name)) and known.is_moved
    }
    if not moved:
        return open_source(entry)
    ports, fed = (tuple(moved.get(port, port) for port in each) for each in (entry.ports, entry.fed))
    source = open_source(entry._replace(ports=ports, fed=fed))

    def read(index: int) -> Row:
        row = dict(source.read(index))
        for port, original in moved.items():
            if original in row:
                row[port] = original.moved(row.pop(original))
        return row

    frame = source.frame
    for port, original in moved.items():
        if frame and frame.layout == image_layout(original.single):
            frame = frame._replace(layout=image_layout(port.single) or frame.layout)
    return source._replace(read=read, frame=frame)
