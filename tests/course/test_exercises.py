"""Each folded solution passes its check, and a typical wrong answer gets the hint that fits it."""

import json
import re
from pathlib import Path

import pytest

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("[0-9]*.ipynb"))
# For each exercise: a slip in its solution, as the old and the new text, and words of the hint.
SLIPS = {
    "global_mean": ("[values.sum(), len(values)]", "[values.mean(), 1]", "mean of the means"),
    "merged_weight": ("alpha / len(A) * ", "", "alpha / r"),
    "average_gradients": ("parameter.grad = torch.zeros_like(parameter)", "continue", "Send zeros"),
    "my_rows": ("-(-len(weight) // lk.world_size())", "len(weight) // lk.world_size()", "rounded up"),
    "my_examples": (" // tensor", "", "per tensor group"),
    "whole_norm": ("    dist.all_reduce(squares)\n", "", "its own shards"),
    "update_average": ("(1 - decay)", "decay", "keeps 90%"),
    "state_to_save": ('"scheduler": scheduler, ', "", "schedule"),
    "train_with_ema": ("parameter.grad /= lk.world_size()", "", "factor of 2"),
    "gathered_bytes": ("micro_batches * ", "", "Each micro-batch"),
}


def exercises_of(lesson):
    """Each exercise's name, and the lesson's imports, its cell and its solution."""
    sources = ["".join(cell["source"]) for cell in json.loads(lesson.read_text())["cells"]]
    imports = "\n".join(re.findall(r"^import .*", sources[1], flags=re.MULTILINE))
    for at, source in enumerate(sources):
        if checked := re.search(r"^exercises\.check\((\w+)\)", source, flags=re.MULTILINE):
            [solution] = re.findall(r"<details>.*```python\n(.*)```.*</details>", sources[at + 1], re.DOTALL)
            yield checked[1], (imports, source[: checked.start()], solution)


EXERCISES = dict(exercise for lesson in LESSONS for exercise in exercises_of(lesson))
pytestmark = pytest.mark.usefixtures("ranks_of")


def verdict(name, answer):
    namespace = {"__name__": "__main__"}
    exec(f"{EXERCISES[name][0]}\n{answer}", namespace)
    return namespace["exercises"].check(namespace[name])


def test_every_lesson_after_the_quickstart_has_an_exercise():
    assert list(EXERCISES) == list(SLIPS)
    assert all(list(exercises_of(lesson)) for lesson in LESSONS[1:])


@pytest.mark.parametrize("name", EXERCISES)
def test_solution_passes(name):
    found = verdict(name, EXERCISES[name][2])
    assert found.ok, found


@pytest.mark.parametrize("name", EXERCISES)
def test_typical_slip_gets_its_hint(name):
    old, new, hint = SLIPS[name]
    assert old in EXERCISES[name][2]
    found = verdict(name, EXERCISES[name][2].replace(old, new))
    assert not found.ok and hint in found.message, found


@pytest.mark.parametrize("name", EXERCISES)
def test_unattempted_exercise_is_not_right_and_raises_nothing(name):
    assert not verdict(name, EXERCISES[name][1]).ok


def test_second_fault_shows_once_the_first_is_fixed():
    reduce = "dist.all_reduce(parameter.grad)"
    half_fixed = EXERCISES["train_with_ema"][1].replace(
        reduce, f"{reduce}; parameter.grad /= lk.world_size()"
    )
    assert "EMA" in verdict("train_with_ema", half_fixed).message


def test_answer_that_raises_gets_its_traceback():
    found = verdict("global_mean", "def global_mean(values): return values.maen()")
    assert not found.ok and "maen" in found.message
