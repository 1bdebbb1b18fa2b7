import os
import sysconfig

import pytest

from tests.manual.pages import ROOT


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working folder, for a user who has `mlgo` on the path and has tuned nothing yet."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


@pytest.fixture
def clone(folder):
    for name in "datasets", "examples", "models", "scripts", "tests":
        (folder / name).symlink_to(ROOT / name)
    return folder
