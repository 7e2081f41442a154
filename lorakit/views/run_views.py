"""The views of a run, each as a function of the run's folder."""

from collections.abc import Callable

from lorakit.storage.folder import RunFolder
from lorakit.views.curves import Answers, Curves
from lorakit.views.drift import Drift
from lorakit.views.gradients import Gradients
from lorakit.views.memory import Memory
from lorakit.views.shards import Shards
from lorakit.views.tables import evals, info, metrics, samples, unit
from lorakit.views.timeline import Timeline
from lorakit.views.view import View

__all__ = [
    "VIEWS",
    "drift",
    "evals",
    "gradients",
    "memory",
    "metrics",
    "samples",
    "shards",
    "timeline",
    "views_of",
]


def loss(folder: RunFolder) -> View:
    known = info(folder)
    best = (known.get("experiment") or {}).get("best")
    return Curves(metrics(folder), evals(folder), known.get("steps"), unit(folder), best)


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
    """If the recorder had to turn this view off, show its reason."""
    if view.empty_message and folder.holds_run():
        view.empty_message = folder.info().get("views_off", {}).get(name, view.empty_message)
    return view


VIEWS: dict[str, Callable[[RunFolder], View]] = {
    view.__name__: view for view in (shards, gradients, drift, timeline, memory)
}


def views_of(folder: RunFolder) -> dict[str, Callable[[RunFolder], View]]:
    """Return the views for a dashboard or report: the loss, `VIEWS`, and any sample answers."""
    has_samples = (info(folder).get("experiment") or {}).get("samples")
    return {"loss": loss} | VIEWS | ({"samples": Answers} if has_samples else {})
