"""Bytes to Model and back, for TFLite and Circle."""

from typing import TYPE_CHECKING

from qtool.lazy import on_first_use

__all__ = ["format_for", "load", "save", "write"]

# Every command imports `output`, and not every one needs NumPy.
if TYPE_CHECKING:
    from qtool.formats.files import format_for, load, save, write
else:
    __getattr__, __dir__ = on_first_use(__name__, {"qtool.formats.files": tuple(__all__)})
