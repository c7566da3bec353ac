import json
from typing import NamedTuple

import jsonschema
import pytest
from hypothesis import settings

from qtool.cli.main import run
from tests.support.paths import ROOT, SHARED

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=40)
settings.load_profile("seeded")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def report(self):
        """Standard output as strict JSON, checked against the schema that it names."""
        report = json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
        jsonschema.validate(report, json.loads((ROOT / "schemas" / f"{report['schema']}.schema.json").read_text()))
        return report


@pytest.fixture
def cli(capfd):
    """Runs a qtool command line in this process."""

    def invoke(*arguments):
        capfd.readouterr()
        code = run([str(argument) for argument in arguments])
        return Outcome(code, *capfd.readouterr())

    return invoke


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference models and vectors in ../shared")
    return SHARED
