"""What every lesson needs: a folder for its runs, and a way to hold its claims against what happened."""

import functools
import os
import tempfile
from contextlib import contextmanager

from IPython.display import display


def folder():
    """The same folder for as long as the kernel lives, however often it is asked for."""
    return _scratch().name


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="lorakit-")


@contextmanager
def claim(says, found=None):
    """Under pytest a failed assertion in here is an error. A reader is told what differs, and goes on."""
    try:
        yield
    except (AssertionError, LookupError, AttributeError, TypeError, ValueError):
        if "PYTEST_CURRENT_TEST" in os.environ:
            raise
        print(f"Your result differs from the lesson's, in which {says}.")
        if found is not None:
            print("You now have:")
            display(found)
