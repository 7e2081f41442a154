"""verify's score: it names the bug of each wrong loop in the table, and passes each right one."""

from pathlib import Path

import pytest
from training_loops import examples, syncing, updates  # noqa: F401  They fill the table.
from training_loops.parts import RIGHT, WRONG

import lorakit as lk

pytestmark = pytest.mark.usefixtures("two_ranks")

#: Words that belong to one cause each, and must come with no other.
CAUSES = (
    "adapters before",
    ".module",
    "no_sync",
    "BatchNorm",
    "per-rank means",
    "frozen weight",
    "other data",
)


@pytest.mark.parametrize("loop", WRONG)
def test_bug_is_caught_at_its_first_step_and_explained(loop):
    fn, step, kind, name, cause = WRONG[loop]
    parity = lk.verify(fn, True, device="cpu")
    found = parity.first_mismatch
    assert not parity and not parity.ok
    assert (found.step, found.kind, found.name) == (step, kind, name), parity
    assert cause in found.cause
    assert sum(words in found.cause for words in CAUSES) <= 1, found.cause


@pytest.mark.parametrize("loop", RIGHT)
def test_right_loop_passes(loop):
    parity = lk.verify(RIGHT[loop], device="cpu")
    assert parity, parity
    assert parity.first_mismatch is None and parity.data.ok.all()


def test_manual_gives_the_score():
    manual = (Path(__file__).parents[2] / "docs/verify.md").read_text()
    assert all(f"| {len(loops)} of {len(loops)} |" in manual for loops in (RIGHT, WRONG))
