"""Runs a Model on a real runtime."""

from qtool.errors import FileError


class RunError(FileError):
    """A runtime refused to load or to run a model."""
