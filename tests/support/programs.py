"""Programs with an environment of their own, which `make test-runtimes` puts in build/runtimes."""

import pytest

from tests.support.old_runtimes import FOLDER


def program(environment, name):
    path = FOLDER / environment / "bin" / name
    return path if path.exists() else pytest.skip(f"needs {environment}, which `make test-runtimes` sets up")
