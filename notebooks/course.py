"""What every lesson needs: a folder for its runs, progress for its slow cells, and checks of its claims."""

import functools
import os
import tempfile
from contextlib import contextmanager

from IPython.display import DisplayHandle, display


def folder():
    """The same folder for as long as the kernel lives, however often it is asked for."""
    return _scratch().name


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="lorakit-")


@contextmanager
def working(doing):
    """Show a line of text for as long as the block runs."""
    line = DisplayHandle()
    line.display({"text/plain": f"{doing} ..."}, raw=True)
    try:
        yield
    finally:
        line.update({"text/plain": ""}, raw=True)


def progress(items, doing):
    """Yield the items, and show how far the loop is, as in "Training (2 of 4) ..."."""
    items, line = list(items), DisplayHandle()
    line.display({"text/plain": f"{doing} ..."}, raw=True)
    try:
        for number, item in enumerate(items, start=1):
            line.update({"text/plain": f"{doing} ({number} of {len(items)}) ..."}, raw=True)
            yield item
    finally:
        line.update({"text/plain": ""}, raw=True)


@contextmanager
def claim(says, found=None):
    """Check what the lesson `says` with the assertions in the block. `found` is what they look at.

    A reader whose result differs is shown both, and can go on. Under pytest, that is an error.
    """
    try:
        yield
    except (AssertionError, LookupError, AttributeError, TypeError, ValueError) as error:
        if "PYTEST_CURRENT_TEST" in os.environ:
            raise
        print(f"✗ Your result differs from the lesson's.\nExpected: {says}.")
        if found is not None:
            print("Got:")
            display(found)
        if str(error):
            print(f"The check stopped with {type(error).__name__}: {error}")
    else:
        print(f"✓ Your result agrees with the lesson's: {says}.")
