"""A `%%ranks` cell, on a rank: its namespace, and what it displays."""

import ast
import functools
import os
import sys
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.pylabtools import print_figure
from traitlets.config import Config

from lorakit.parallel.process import rank
from lorakit.ranks.serialization import Serialized, remember_source

Bundle = dict[str, Any]
#: The key of a bundle that holds one of lorakit's views. The kernel shows it, so that its controls work.
VIEW = "lorakit/view"
_displayed: list[Bundle] = []
_received: set[str] = set()
_assigned: set[str] = set()


@dataclass(frozen=True)
class Cell:
    """Code for the ranks with these `pids`. `absent` says why a name that it may read isn't there."""

    source: str
    filename: str
    pids: list[int]
    names: list[str]
    values: Serialized
    reads: set[str]
    binds: set[str]
    absent: dict[str, str]


@dataclass(frozen=True)
class Report:
    """What a cell did on one rank. Its last expression is in `value`, or is `for_kernel` to show."""

    displayed: list[Bundle]
    received: set[str]
    assigned: set[str]
    value: Bundle | None = None
    for_kernel: Any = None


class _Collector(DisplayPublisher):
    def publish(self, data: Bundle, *_: Any, **__: Any) -> None:
        _displayed.append(_portable(data))

    def clear_output(self, wait: bool = False) -> None:
        _displayed.clear()


def _portable(bundle: Bundle) -> Bundle:
    # A widget's state stays on the rank, so the notebook could never draw it.
    return {kind: data for kind, data in bundle.items() if "jupyter.widget" not in kind}


@functools.cache
def _shell() -> Any:
    """A shell of the rank's own makes `display`, `plt.show` and line magics work as they do in the kernel."""
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, display_pub_class=_Collector)
    png = shell.display_formatter.formatters["image/png"]
    png.for_type_by_name("matplotlib.figure", "Figure", functools.partial(print_figure, base64=True))
    shell.display_formatter.ipython_display_formatter.for_type_by_name(
        "lorakit.views.view", "View", lambda view: _displayed.append({VIEW: view, "text/plain": repr(view)})
    )
    return shell


def run(cell: Cell) -> Report | None:
    """Run it, unless it was meant for ranks that have been replaced since."""
    if os.getpid() not in cell.pids:
        return None
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    shell = _shell()
    namespace = shell.user_ns
    namespace.update(zip(cell.names, cell.values.load(), strict=True))
    _received.update(cell.names)
    for name in cell.reads:
        spec = namespace[name].__spec__ if type(namespace.get(name)) is ModuleType else None
        if spec and spec.name not in sys.modules and PathFinder.find_spec(spec.name.partition(".")[0]):
            namespace[name] = import_module(spec.name)  # It was forgotten because its file changed.
    before = {name: id(value) for name, value in namespace.items()}
    value = bundle = None
    try:
        value = _execute(cell, namespace)
        if getattr(type(value), "shown_by_kernel", False):
            value = value if rank() == 0 else None
        elif value is not None:
            value, bundle = None, _portable(shell.display_formatter.format(value)[0]) or None
    except NameError as error:
        if error.name in cell.absent:
            error.add_note(cell.absent[error.name])
        raise
    finally:
        _assigned.update(name for name, now in namespace.items() if before.get(name) != id(now))
        _assigned.update(cell.binds & namespace.keys())  # A new value can have the id of the old one.
        shell.events.trigger("post_execute")  # Shows open figures.
    return report(bundle, value)


def _execute(cell: Cell, namespace: dict[str, Any]) -> Any:
    remember_source(cell.filename, cell.source.splitlines(keepends=True))
    tree = ast.parse(cell.source, cell.filename)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, cell.filename, "exec"), namespace)
    if not isinstance(last, ast.Expr):
        return None
    value = eval(compile(ast.Expression(last.value), cell.filename, "eval"), namespace)
    return None if _shell().displayhook.semicolon_at_end_of_expression(cell.source) else value


def report(value: Bundle | None = None, for_kernel: Any = None) -> Report:
    """Hand over what has gathered since the last report. The kernel asks for it after a cell failed."""
    displayed = [bundle for bundle in _displayed if bundle != value]  # A figure can be both.
    gathered = Report(displayed, set(_received), set(_assigned), value, for_kernel)
    for gathering in (_displayed, _received, _assigned):
        gathering.clear()
    return gathered


def read(name: str) -> dict[str, Any]:
    namespace = _shell().user_ns
    return {name: namespace[name]} if name in namespace else {}
