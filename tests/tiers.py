"""Parameters whose cases are left to `make test-full`, so that `make test` stays short."""

import pytest


def only_in_full(*values):
    return [pytest.param(value, marks=pytest.mark.full) for value in values]


def large_only_in_full(layouts):
    """Layouts of more than two ranks cost the most, since they share two cores."""
    small = [layout for layout in layouts if layout.ranks <= 2]
    return small + only_in_full(*(layout for layout in layouts if layout.ranks > 2))
