"""Bytes to Model and back, for TFLite and Circle."""

from qtool.formats.files import format_for, load, save, write

__all__ = ["format_for", "load", "save", "write"]
