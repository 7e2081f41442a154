"""The lessons' exercises. `check(answer)` tries the function on real ranks, and says how it went."""

from dataclasses import dataclass

import course
from trials import TRIALS

import lorakit as lk


@dataclass
class Verdict:
    ok: bool
    message: str

    def __repr__(self):
        return f"{'✓' if self.ok else '✗'} {self.message}"


def check(answer):
    """Check the exercise that `answer` is named for. A wrong answer is described, and raises nothing."""
    if answer.__name__ not in TRIALS:
        return Verdict(False, f"No exercise is called {answer.__name__}. Keep the name that the lesson gave.")
    if "NotImplementedError" in answer.__code__.co_names:
        return Verdict(False, "Not tried yet. Replace the raise with your answer, and run the cell again.")
    try:
        with course.working("Running your function on test inputs"):
            mistake = TRIALS[answer.__name__](answer)
    except lk.LorakitError as error:
        cause = getattr(error, "cause", None)
        what = (
            f"Your function raised {type(cause).__name__}: {cause}"
            if cause
            else f"It didn't finish:\n{error}"
        )
        return Verdict(False, f"Not yet. {what}")
    if mistake:
        return Verdict(False, f"Not yet. {mistake}")
    return Verdict(True, "Correct. Your function gave the expected result in every test.")
