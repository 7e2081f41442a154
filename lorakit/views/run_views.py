"""Every view of a run, each a function of its folder."""

from collections.abc import Callable

from lorakit.runs.folder import RunFolder
from lorakit.views.drift import Drift
from lorakit.views.gradients import Gradients
from lorakit.views.memory import Memory
from lorakit.views.shards import Shards
from lorakit.views.tables import Samples, evals, metrics
from lorakit.views.timeline import Timeline
from lorakit.views.view import View

__all__ = ["VIEWS", "drift", "evals", "gradients", "memory", "metrics", "shards", "timeline"]


def shards(folder: RunFolder) -> View:
    return Shards(Samples(folder, "shards").last())


def gradients(folder: RunFolder) -> View:
    return Gradients(folder)


def drift(folder: RunFolder) -> View:
    return Drift(folder)


def timeline(folder: RunFolder) -> View:
    return Timeline(folder)


def memory(folder: RunFolder) -> View:
    return Memory(folder)


VIEWS: dict[str, Callable[[RunFolder], View]] = {
    view.__name__: view for view in (shards, gradients, drift, timeline, memory)
}
