"""The errors that users see. Each kind owns its exit code."""

from __future__ import annotations

import os

from qtool.text import printable


class QtoolError(Exception):
    """Base of every error that qtool raises on purpose. Each argument is one line, whatever names it holds."""

    exit_code = 3
    kind = "file"

    def __str__(self) -> str:
        return "\n".join(printable(str(line)) for line in self.args)


class GateError(QtoolError):
    """A demand such as --min-sqnr or --strict cannot be met."""

    exit_code = 1
    kind = "gate"


class UsageError(QtoolError, ValueError):
    """An option or argument is wrong, or contradicts another."""

    exit_code = 2
    kind = "usage"


class FileError(QtoolError):
    """A file cannot be read, used or written."""

    def __init__(self, path: str | os.PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(path, cause, remedy)
        self.path, self.cause, self.remedy = os.fspath(path), cause, remedy

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.cause.rstrip('.')}. {self.remedy}")


class RunError(FileError):
    """A runtime refused to load or to run a model."""


class MissingExtraError(QtoolError):
    """An optional package, program or driver is needed and not installed."""

    kind = "missing-extra"

    @classmethod
    def of_package(cls, package: str, purpose: str) -> MissingExtraError:
        return cls(f"{purpose} needs the package {package}. Install it with: pip install {package}")
