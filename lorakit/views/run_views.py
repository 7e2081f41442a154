"""Every view of a run, each a function of its folder."""

from collections.abc import Callable

from lorakit.runs.folder import RunFolder
from lorakit.views.drift import Drift
from lorakit.views.gradients import Gradients
from lorakit.views.memory import Memory
from lorakit.views.shards import Shards
from lorakit.views.tables import evals, metrics
from lorakit.views.timeline import Timeline
from lorakit.views.view import View

__all__ = ["VIEWS", "drift", "evals", "gradients", "memory", "metrics", "shards", "timeline"]


def shards(folder: RunFolder) -> View:
    return Shards(folder.log("shards").last())


def gradients(folder: RunFolder) -> View:
    return _unless_off("gradients", Gradients(folder), folder)


def drift(folder: RunFolder) -> View:
    return Drift(folder)


def timeline(folder: RunFolder) -> View:
    return _unless_off("timeline", Timeline(folder), folder)


def memory(folder: RunFolder) -> View:
    return _unless_off("memory", Memory(folder), folder)


def _unless_off(name: str, view: View, folder: RunFolder) -> View:
    if view.nothing and folder.holds_run():
        view.nothing = folder.info().get("views_off", {}).get(name, view.nothing)
    return view


VIEWS: dict[str, Callable[[RunFolder], View]] = {
    view.__name__: view for view in (shards, gradients, drift, timeline, memory)
}
