"""Runs a `%%ranks` cell on a rank, and shows the ranks' outputs in the notebook.

`run` executes the cell in the rank's own IPython shell, and returns a `Report` of what it displayed. In the
kernel, `show` displays identical outputs once and different ones side by side.
"""

import ast
import base64
import functools
import html
import os
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import PathFinder
from itertools import zip_longest
from types import ModuleType
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.pylabtools import print_figure
from IPython.display import display
from traitlets.config import Config

from lorakit.parallel.process import rank
from lorakit.ranks.job import name_ranks
from lorakit.ranks.serialization import Serialized, remember_source

#: One output in each of its formats, by MIME type.
Bundle = dict[str, Any]
#: The key of a bundle that holds one of lorakit's views. The kernel shows it, so that its controls work.
VIEW = "lorakit/view"
_INLINE_BACKEND = "module://matplotlib_inline.backend_inline"
_displayed: list[Bundle] = []
_received: set[str] = set()
_assigned: set[str] = set()


@dataclass(frozen=True)
class Cell:
    """A cell's code, with the kernel's variables that it needs."""

    source: str
    filename: str
    pids: list[int]  # The processes whose variables the kernel knows. Others don't run the cell.
    names: list[str]
    values: Serialized
    reads: set[str]
    binds: set[str]
    lost: dict[str, str]  # For each variable lost in a restart, the note to add to its NameError.


@dataclass(frozen=True)
class Report:
    """What a cell did on one rank. Its last expression is formatted in `value`, or sent as `for_kernel`."""

    displayed: list[Bundle]
    received: set[str]
    assigned: set[str]
    value: Bundle | None = None
    for_kernel: Any = None


class _Collector(DisplayPublisher):
    def publish(self, data: Bundle, *_: Any, **__: Any) -> None:
        _displayed.append(_without_widgets(data))

    def clear_output(self, wait: bool = False) -> None:
        _displayed.clear()


def _without_widgets(bundle: Bundle) -> Bundle:
    # A widget's state stays on the rank, so the notebook could never draw it.
    return {kind: data for kind, data in bundle.items() if "jupyter.widget" not in kind}


@functools.cache
def _shell() -> Any:
    """The rank's own shell, which makes `display`, `plt.show` and line magics work as in the kernel."""
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, display_pub_class=_Collector)
    png = shell.display_formatter.formatters["image/png"]
    png.for_type_by_name("matplotlib.figure", "Figure", functools.partial(print_figure, base64=True))
    if "matplotlib" in sys.modules:  # The fork server has imported it, so it is too late for MPLBACKEND.
        sys.modules["matplotlib"].use(_INLINE_BACKEND)
    shell.display_formatter.ipython_display_formatter.for_type_by_name(
        "lorakit.views.view", "View", lambda view: _displayed.append({VIEW: view, "text/plain": repr(view)})
    )
    return shell


def run(cell: Cell) -> Report | None:
    """Run the cell. Returns None without running it if the ranks were replaced after it was sent."""
    if os.getpid() not in cell.pids:
        return None
    os.environ["MPLBACKEND"] = _INLINE_BACKEND
    shell = _shell()
    namespace = shell.user_ns
    namespace.update(zip(cell.names, cell.values.load(), strict=True))
    _received.update(cell.names)
    for name in cell.reads:
        spec = namespace[name].__spec__ if type(namespace.get(name)) is ModuleType else None
        if spec and spec.name not in sys.modules and PathFinder.find_spec(spec.name.partition(".")[0]):
            namespace[name] = import_module(spec.name)  # It was unloaded because its file changed.
    before = {name: id(value) for name, value in namespace.items()}
    value = bundle = None
    try:
        value = _execute(cell, namespace)
        if getattr(type(value), "shown_by_kernel", False):
            value = value if rank() == 0 else None
        elif value is not None:
            value, bundle = None, _without_widgets(shell.display_formatter.format(value)[0]) or None
    except NameError as error:
        if error.name in cell.lost:
            error.add_note(cell.lost[error.name])
        raise
    finally:
        _assigned.update(name for name, now in namespace.items() if before.get(name) != id(now))
        _assigned.update(cell.binds & namespace.keys())  # A new value can have the id of the old one.
        shell.events.trigger("post_execute")  # This shows the open figures.
    return report(bundle, value)


def _execute(cell: Cell, namespace: dict[str, Any]) -> Any:
    remember_source(cell.filename, cell.source.splitlines(keepends=True))
    tree = ast.parse(cell.source, cell.filename)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, cell.filename, "exec"), namespace)
    if not isinstance(last, ast.Expr):
        return None
    value = eval(compile(ast.Expression(last.value), cell.filename, "eval"), namespace)
    after_last = cell.source.encode().splitlines()[(last.end_lineno or 0) - 1][last.end_col_offset :]
    return None if after_last.lstrip().startswith(b";") else value


def report(value: Bundle | None = None, for_kernel: Any = None) -> Report:
    """What has happened since the last report. The kernel also calls this after a cell has failed."""
    # A figure that is the last expression has been displayed too.
    displayed = [bundle for bundle in _displayed if bundle != value]
    result = Report(displayed, set(_received), set(_assigned), value, for_kernel)
    for collection in (_displayed, _received, _assigned):
        collection.clear()
    return result


def read(name: str) -> dict[str, Any]:
    namespace = _shell().user_ns
    return {name: namespace[name]} if name in namespace else {}


_IN_HTML = ("text/html", "image/svg+xml", "image/png", "image/jpeg")


def show(reports: Sequence[Report]) -> None:
    """In the kernel: display the ranks' outputs."""
    for bundles in zip_longest(*(report.displayed for report in reports)):
        _show_in_turn(_group(bundles), len(reports))
    groups = _group([report.value for report in reports])
    if len(groups) > 1 and all(len(bundle) == 1 or bundle.keys() & _IN_HTML for _, bundle in groups):
        display(_side_by_side(groups), raw=True)
    else:
        _show_in_turn(groups, len(reports))
    if reports[0].for_kernel is not None:
        display(reports[0].for_kernel)


def _group(bundles: Sequence[Bundle | None]) -> list[tuple[list[int], Bundle]]:
    """Each distinct output, with the ranks that made it."""
    groups: list[tuple[list[int], Bundle]] = []
    for number, bundle in enumerate(bundles):
        if bundle:
            same = next((ranks for ranks, other in groups if _appearance(other) == _appearance(bundle)), None)
            if same is None:
                groups.append(([number], bundle))
            else:
                same.append(number)
    return groups


def _appearance(bundle: Bundle) -> Bundle:
    if VIEW in bundle:
        return {VIEW: bundle["text/plain"]}
    # The text beside a rich form is often just an address in memory.
    return {kind: data for kind, data in bundle.items() if kind != "text/plain"} or bundle


def _show_in_turn(groups: list[tuple[list[int], Bundle]], size: int) -> None:
    for ranks, bundle in groups:
        if len(ranks) < size:
            print(f"[{name_ranks(ranks)}]")
        display(bundle.get(VIEW, bundle), raw=VIEW not in bundle)


def _side_by_side(groups: list[tuple[list[int], Bundle]]) -> Bundle:
    texts, columns = [], []
    for ranks, bundle in groups:
        label = name_ranks(ranks)
        texts.append(textwrap.indent(bundle.get("text/plain", ""), f"[{label}] "))
        columns.append(f'<div style="flex:0 1 auto;overflow-x:auto"><b>{label}</b><br>{_html(bundle)}</div>')
    page = f'<div style="display:flex;flex-wrap:wrap;gap:0.5em 2em">{"".join(columns)}</div>'
    return {"text/plain": "\n".join(texts), "text/html": page}


def _html(bundle: Bundle) -> str:
    kind = next((kind for kind in _IN_HTML if kind in bundle), "text/plain")
    data: Any = bundle.get(kind, "")
    if kind == "text/plain":
        return f"<pre>{html.escape(data)}</pre>"
    if kind in ("image/png", "image/jpeg"):
        encoded = data if isinstance(data, str) else base64.b64encode(data).decode()
        return f'<img src="data:{kind};base64,{encoded}">'
    return data
