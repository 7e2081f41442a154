"""Each folded solution passes its check, as do other right answers. A wrong one gets a fitting hint."""

import json
import re
from pathlib import Path

import pytest
from learners_answers import OTHER_WAYS, SLIPS

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("[0-9]*.ipynb"))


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
    assert list(EXERCISES) == list(SLIPS) == list(OTHER_WAYS)
    assert all(list(exercises_of(lesson)) for lesson in LESSONS[1:])


@pytest.mark.parametrize("name", EXERCISES)
def test_solution_passes(name):
    found = verdict(name, EXERCISES[name][2])
    assert found.ok, found


def edited(name, old, new):
    solution = EXERCISES[name][2]
    if old is None:
        return f"{solution.splitlines()[0]}\n    {new}"
    assert old in solution
    return solution.replace(old, new)


def cases(table):
    return [
        pytest.param(name, *row, id=f"{name}-{at}") for name in table for at, row in enumerate(table[name])
    ]


@pytest.mark.parametrize(("name", "old", "new"), cases(OTHER_WAYS))
def test_other_right_answer_passes(name, old, new):
    found = verdict(name, edited(name, old, new))
    assert found.ok, found


@pytest.mark.parametrize(("name", "old", "new", "hint"), cases(SLIPS))
def test_slip_gets_its_hint(name, old, new, hint):
    found = verdict(name, edited(name, old, new))
    assert not found.ok and hint in found.message and "Traceback" not in found.message, found


@pytest.mark.parametrize("name", EXERCISES)
def test_unattempted_exercise_is_not_right_and_raises_nothing(name):
    assert not verdict(name, EXERCISES[name][1]).ok


def test_second_fault_shows_once_the_first_is_fixed():
    reduce = "dist.all_reduce(parameter.grad)"
    half_fixed = EXERCISES["train_with_ema"][1].replace(
        reduce, f"{reduce}; parameter.grad /= lk.world_size()"
    )
    assert "EMA" in verdict("train_with_ema", half_fixed).message


def test_answer_that_fits_no_known_mistake_gets_no_guess():
    found = verdict("global_mean", "def global_mean(values): return 123.0")
    assert not found.ok and found.message.endswith("Expected: 4\n  Got:      123")


def test_answer_that_raises_gets_its_error():
    found = verdict("global_mean", "def global_mean(values): return values.maen()")
    assert not found.ok and "maen" in found.message
