"""How a model that was converted from ONNX relates to that original."""

from __future__ import annotations

from typing import NamedTuple


class OriginalPort(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axes: tuple[int, ...]  # `numpy.transpose` with these makes the converted model's layout of the original's

    @property
    def is_moved(self) -> bool:
        return self.axes != tuple(sorted(self.axes))


class Conversion(NamedTuple):
    size: int  # of the original in bytes, with the weights that it keeps in other files
    inputs: dict[str, OriginalPort]  # by the converted tensor's name
    outputs: dict[str, OriginalPort]

    def changes(self) -> list[str]:
        """What an application that was written for the original must now do differently."""
        found = []
        for side, ports in (("input", self.inputs), ("output", self.outputs)):
            for name, port in ports.items():
                if port.is_moved:
                    shape = [port.shape[axis] for axis in port.axes]
                    found.append(
                        f"The layout of {side} {port.name!r} changed from {list(port.shape)} in ONNX to {shape}, as by"
                        f" transpose{port.axes}. Your application must {'give' if side == 'input' else 'read'} it so."
                    )
                if name != port.name:
                    found.append(f"The ONNX {side} {port.name!r} is now called {name!r}.")
        return found
