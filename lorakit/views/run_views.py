"""The views of a run, each as a function of the run's folder, and the report that holds them all."""

import base64
import hashlib
from collections.abc import Callable, Mapping
from html import escape
from pathlib import Path
from typing import Any

from lorakit.files import StrPath, replacing
from lorakit.storage.folder import RunFolder
from lorakit.storage.settings import flattened
from lorakit.views import page, style, tables
from lorakit.views.curves import Curves
from lorakit.views.drift import Drift
from lorakit.views.gradients import Gradients
from lorakit.views.memory import Memory
from lorakit.views.progress import Progress
from lorakit.views.replay.view import Replay
from lorakit.views.samples import Samples
from lorakit.views.shards import Shards
from lorakit.views.timeline import Timeline
from lorakit.views.view import View

_REPORT_STYLE = """
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h1, td { overflow-wrap: anywhere }
h2 { margin: 1.6em 0 0.4em }
table { border-collapse: collapse }
th, td { text-align: left; vertical-align: top; padding: 0.2em 2em 0.2em 0; border-bottom: 1px solid #8884 }
td, .reason { white-space: pre-wrap }
"""
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(page.SCRIPT.encode()).digest()).decode()
# The report loads nothing, and runs no script but that one.
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    f"script-src 'unsafe-hashes' 'sha256-{_SCRIPT_HASH}'"
)
_MAX_REPORT_BYTES = 4_000_000


def loss(folder: RunFolder) -> View:
    info = tables.info(folder)
    best = (info.get("experiment") or {}).get("best")
    return Curves(tables.metrics(folder), tables.evals(folder), tables.unit(folder), best)


def shards(folder: RunFolder) -> View:
    return Shards(folder.log("shards").last())


VIEWS: dict[str, Callable[[RunFolder], View]] = {
    "shards": shards,
    "replay": Replay,
    "gradients": Gradients,
    "drift": Drift,
    "timeline": Timeline,
    "memory": Memory,
}


def views_of(folder: RunFolder) -> dict[str, Callable[[RunFolder], View]]:
    """Return the views for a dashboard or report: the loss, any samples, and `VIEWS`."""
    has_samples = (tables.info(folder).get("experiment") or {}).get("samples")
    return {"loss": loss} | ({"samples": Samples} if has_samples else {}) | VIEWS


def write_report(folder: RunFolder, file: StrPath) -> Path:
    """Write a run's views and settings as one self-contained HTML file."""
    info, progress = folder.info(), Progress.read(folder, folder.log("metrics"))
    views = {name: make(folder) for name, make in views_of(folder).items()}
    drawings = page.switches([(view, {}) for view in views.values()], max_bytes=_MAX_REPORT_BYTES)
    dashboard = progress.html(with_path=False) + page.tabs(dict(zip(views, drawings, strict=True)))
    seconds = tables.metrics(folder)["seconds"]
    summary = f"{style.counted(len(seconds), 'step')} took {style.duration(seconds.sum())}."
    parts = [
        f"<h1>{escape(folder.path.name)}</h1>",
        f"<p>{summary}</p>" if len(seconds) else "",
        f'<p class="reason">{escape(progress.reason)}</p>' if progress.reason else "",
        *(f"<p>{escape(note)}</p>" for note in info.get("notes", ())),
        f"<div class='lk'>{dashboard}</div>",
        _table("Results", info.get("results")),
        _table("Last evaluation", {row.pop("weights"): row for row in folder.rows("evals")}),
        _table("Settings", info.get("experiment")),
        _table("Versions", info.get("versions")),
    ]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{escape(folder.path.name)} · lorakit</title><style>{_REPORT_STYLE}</style>{page.HEAD}"
    )
    body = "\n".join(part for part in parts if part)
    path = Path(file).expanduser().absolute()
    with replacing(path) as draft:
        document = f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'
        draft.write_text(document, encoding="utf-8", errors="replace")
    return path


def _cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _table(heading: str, entries: Mapping[str, Any] | None) -> str:
    rows = "".join(
        f"<tr><th>{escape(name)}</th><td>{escape(_cell(value))}</td></tr>"
        for name, value in flattened(entries or {}).items()
        if value is not None
    )
    return f"<h2>{heading}</h2><table>{rows}</table>" if rows else ""
