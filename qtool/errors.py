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
    """An optional dependency is needed and not installed."""

    kind = "missing-extra"

    def __init__(self, package: str, purpose: str) -> None:
        super().__init__(f"{purpose} needs the package {package}. Install it with: pip install {package}")


class MissingConverterError(MissingExtraError):
    """There is no onnx2tf to convert an ONNX model."""

    def __init__(self, given: str | os.PathLike[str] | None) -> None:
        missing = f"--converter {given} is not a program that can be run" if given else "none is on the PATH"
        QtoolError.__init__(
            self,
            f"An ONNX model needs the converter onnx2tf, and {missing}. This gives it an environment of its own:",
            "  uv tool install --python 3.12 onnx2tf",
        )


class MissingDriverError(MissingExtraError):
    """LiteRT's GPU accelerator finds nothing that is fit to run on."""

    def __init__(self, message: str) -> None:
        QtoolError.__init__(self, message)
