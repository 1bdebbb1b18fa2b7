import shlex
import textwrap

import pytest
from typer.testing import CliRunner

from mlgo.cli.app import app
from mlgo.collect import race


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(race, "_MOST_ROUNDS", race.FEWEST_ROUNDS)


@pytest.fixture
def write(tmp_path):
    def write(text, name="kernels.py"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    return write


@pytest.fixture
def run():
    """Runs a command in this process, and gives all that it printed."""

    def run(command):
        return CliRunner().invoke(app, shlex.split(command)[1:], catch_exceptions=False).output

    return run
