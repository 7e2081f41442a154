"""The replay: what each rank holds of each block as one measured step goes on, event by event."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from lorakit.errors import ConfigError
from lorakit.storage.folder import RunFolder
from lorakit.views import markup, style, tables
from lorakit.views.drawing import Control, Frame, Key, Panel, Table
from lorakit.views.replay.events import MeasuredEvents, sizes
from lorakit.views.replay.player import player_html
from lorakit.views.replay.scene import Scene
from lorakit.views.replay.still import still_panel
from lorakit.views.view import View

_COLUMNS = ["step", "event", "kind", "module", "rank", "holds", "bytes"]
_NOT_LOGGED = (
    "This run has no replay. It was recorded by an earlier release of lorakit, or its steps called neither "
    "the model nor its blocks. Steps that you train or resume now are logged for it."
)


class Replay(View):
    """One step, event by event. Choose a `step=`, and an `event=` by its number or as `"peak"`."""

    def __init__(self, folder: RunFolder) -> None:
        self._log = tables.FrozenLog(folder.log("replay").file)
        self._steps = self._log.steps()
        self._measured: dict[int, MeasuredEvents] = {}
        self._scenes: dict[tuple[int, int], Scene] = {}
        if not self._steps:
            reason = tables.why_empty(folder, "replay")
            has_samples = reason == tables.NO_STEPS and folder.log("memory").steps()
            self.empty_message = _NOT_LOGGED if has_samples else reason

    def table(self) -> pd.DataFrame:
        parts = [_table(MeasuredEvents(self._log.at(step))) for step in self._steps]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=_COLUMNS)

    def events(self, step: int | None = None) -> pd.DataFrame:
        """Return a row for each event of a step, by default the last, with its `sentence`."""
        measured = self._chosen_step(step)
        rows = [
            (at + 1, event.kind, _module(measured, event.block), ": ".join(said))
            for at, (event, said) in enumerate(zip(measured.events, measured.sentences, strict=True))
        ]
        return pd.DataFrame(rows, columns=["event", "kind", "module", "sentence"])

    def blocks(self, event: int | str, step: int | None = None) -> pd.DataFrame:
        """Return the bytes that each rank holds of each block after an event."""
        measured = self._chosen_step(step)
        at = self.choose({"step": measured.step, "event": event})["event"] - 1
        held = next(islice(measured.states(), at, None)).transpose(1, 0, 2)
        levels = {"module": measured.modules, "rank": range(measured.ranks), "holds": measured.holds}
        index = pd.MultiIndex.from_product(list(levels.values()), names=list(levels))
        return pd.DataFrame({"bytes": held.ravel()}, index).reset_index()

    def controls(self) -> list[Control]:
        last = self._steps[-1]
        events = range(1, len(self._at(last).events) + 1)
        return [Control("step", self._steps, last, "slider"), Control("event", events, 1, "player")]

    def choose(self, choices: Mapping[str, Any]) -> dict[str, Any]:
        # The steps of a run may have different numbers of events.
        chosen = super().choose({name: value for name, value in choices.items() if name != "event"})
        measured, event = self._at(chosen["step"]), choices.get("event", 1)
        if event != "peak" and event not in range(1, len(measured.events) + 1):
            raise ConfigError(
                f"step {measured.step} has no event {event!r}. "
                f"Give a number from 1 to {len(measured.events)}, or 'peak'."
            )
        return chosen | {"event": measured.fullest() + 1 if event == "peak" else int(event)}

    def picture(self, **choices: Any) -> tuple[dict[str, str], dict[str, Any]]:
        # A picture can't be played, so it shows the moment that has the most in it.
        return super().picture(**choices | ({"event": "peak"} if choices.get("event", 1) == 1 else {}))

    def title(self, **choices: Any) -> str:
        measured = self._at(choices["step"])
        totals = measured.totals.sum(2)
        who = "a rank" if measured.ranks > 1 else "the one rank"
        held = f"holds {sizes(totals[0].tolist())} at the start, and up to {style.size(totals.max())}"
        return f"Step {measured.step:,}: {who} {held}"

    def key(self, **choices: Any) -> list[Key]:
        return self._scene(choices).key()

    def notes(self, **choices: Any) -> list[str]:
        scene = self._scene(choices)
        notes = [
            "Each bar is a share of its block. The curves are to scale, without scratch space and buffers."
        ]
        if len(scene.micro_batches) <= (last := scene.micro_batches[-1]):
            drawn = style.listed(str(number + 1) for number in scene.micro_batches)
            notes.append(f"Of {last + 1} micro-batches, the picture has {drawn}; `.data` has all.")
        if not scene.step.counts_activations:
            notes.append(
                "Activations weren't counted: the loop has its own `saved_tensors_hooks`, "
                "or calls the blocks and not the model."
            )
        if scene.ranks < scene.step.ranks:
            notes.append(f"The first {scene.ranks} ranks are drawn; `.data` has all.")
        return notes

    def text(self, **choices: Any) -> str:
        """Return the title, the event's sentence and the notes."""
        if self.empty_message:
            return self.empty_message
        chosen = self.choose(choices)
        return "\n".join([self.title(**chosen), self._sentence(chosen), *self.notes(**chosen)])

    def panels(self, **choices: Any) -> list[Panel | Table]:
        scene = self._scene(choices)
        return [still_panel(scene, scene.frames.index(choices["event"] - 1), self._sentence(choices))]

    def draw_html(self, **choices: Any) -> str:
        scene = self._scene(choices)
        head = markup.html_of(Frame(self.title(**choices), scene.key(), [], []))
        player = player_html(scene, scene.frames.index(choices["event"] - 1))
        return f"{head}{player}<div class='lk-faint'>{markup.paragraphs(self.notes(**choices))}</div>"

    def _at(self, step: int) -> MeasuredEvents:
        if step not in self._measured:
            self._measured[step] = MeasuredEvents(self._log.at(step))
        return self._measured[step]

    def _chosen_step(self, step: int | None) -> MeasuredEvents:
        if self.empty_message:
            raise ConfigError(self.empty_message)
        return self._at(self.choose({} if step is None else {"step": step})["step"])

    def _scene(self, choices: Mapping[str, Any]) -> Scene:
        measured = self._at(choices["step"])
        key = measured.step, choices["event"]
        if key not in self._scenes:
            self._scenes = {key: Scene(measured, choices["event"] - 1)}
        return self._scenes[key]

    def _sentence(self, choices: Mapping[str, Any]) -> str:
        return ": ".join(self._at(choices["step"]).sentences[choices["event"] - 1])


def _module(measured: MeasuredEvents, block: int | None) -> str:
    return "" if block is None else measured.modules[block]


def _table(measured: MeasuredEvents) -> pd.DataFrame:
    event, rank, holds = np.indices(measured.totals.shape).reshape(3, -1)
    kinds = np.array([each.kind for each in measured.events], object)
    modules = np.array([_module(measured, each.block) for each in measured.events], object)
    columns = [
        measured.step,
        event + 1,
        kinds[event],
        modules[event],
        rank,
        np.array(measured.holds, object)[holds],
    ]
    return pd.DataFrame(dict(zip(_COLUMNS, [*columns, measured.totals.ravel()], strict=True)))
