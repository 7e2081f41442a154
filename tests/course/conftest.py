from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def beside_the_lessons(monkeypatch):
    """The lessons import the modules in their own folder."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "notebooks")
