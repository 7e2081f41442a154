"""The versions of torch and transformers that lorakit was tested with, and what happens with others."""

import functools
import re
import warnings
from importlib import metadata

from lorakit.errors import ConfigError

#: The oldest and the newest (major, minor) that the tests have run on.
TRIED = {"torch": ((2, 10), (2, 14)), "transformers": ((5, 0), (5, 27))}
#: Ranks set this, because the process that started them has already warned.
is_checked = False


@functools.cache
def release(package: str) -> tuple[int, ...]:
    """The installed (major, minor) version."""
    return tuple(int(number) for number in re.findall(r"\d+", metadata.version(package))[:2])


def warn_if_untried() -> None:
    """Warn once per process if torch or transformers is outside the tested range."""
    global is_checked
    if is_checked:
        return
    is_checked = True
    untried = [
        f"{package} {metadata.version(package)} (tried: {_span(oldest, newest)})"
        for package, (oldest, newest) in TRIED.items()
        if not oldest <= release(package) <= newest
    ]
    if untried:
        warnings.warn(
            f"lorakit hasn't been tried with {' or '.join(untried)}. lk.verify checks your experiment on it.",
            stacklevel=3,
        )


def require_compatible(is_compatible: bool, what: str, package: str = "torch") -> None:
    """Raise an error if a private name that `what` relies on has changed in the installed `package`."""
    if not is_compatible:
        raise ConfigError(
            f"{what} relies on internals that differ in {package} {metadata.version(package)}. "
            f"Upgrade lorakit, or install {package} {_span(*TRIED[package])}."
        )


def _span(oldest: tuple[int, int], newest: tuple[int, int]) -> str:
    first, last = (f"{major}.{minor}" for major, minor in (oldest, newest))
    return first if first == last else f"{first} to {last}"
