"""Which of the kernel's variables a `%%ranks` cell needs, and which the ranks already have."""

import ast
import dis
import hashlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from lorakit.ranks.serialization import serialize


class Fetched(list):
    """The ranks' values of `name`. Marked, so that `x = lk.fetch("x")` doesn't replace their `x`."""

    name = ""


class SentVariables:
    """The kernel's record of one `%%ranks` namespace."""

    def __init__(self) -> None:
        self.lost: set[str] = set()
        self._assigned: set[str] = set()
        self._sent: dict[str, bytes] = {}
        # Kernel variables that the ranks have their own of. They may be huge, so only rebinding is noticed.
        self._shadowed: dict[str, Callable[[], Any]] = {}
        self._read_by_functions: set[str] = set()

    def to_send(self, read: set[str], read_later: set[str], kernel: Mapping[str, Any]) -> dict[str, bytes]:
        """Of the names that `scan` found, those that are new or changed in the kernel, with their digests."""
        changed = {}
        for name in sorted((read | self._read_by_functions) & kernel.keys()):
            if isinstance(kernel[name], Fetched) and kernel[name].name == name:
                continue
            if name not in self._shadowed or self._shadowed[name]() is not kernel[name]:
                digest = hashlib.sha1(
                    serialize({f"`{name}`": kernel[name]}).data, usedforsecurity=False
                ).digest()
                if digest != self._sent.get(name):
                    changed[name] = digest
        self._read_by_functions |= read_later
        return changed

    def note_sent(self, digests: Mapping[str, bytes]) -> None:
        self._sent.update(digests)
        self._assigned -= digests.keys()
        self.lost -= digests.keys()
        for name in digests:
            self._shadowed.pop(name, None)

    def note_assigned(self, names: Iterable[str], read: set[str], kernel: Mapping[str, Any]) -> None:
        """The ranks' values now hold until the kernel's change. Only names just `read` have a true digest."""
        for name in names:
            self._assigned.add(name)
            self.lost.discard(name)
            if name in kernel and not (name in read and name in self._sent):
                self._sent.pop(name, None)
                self._shadowed[name] = _reference(kernel[name])

    def release(self, name: str) -> None:
        """Let the kernel's `name` be sent again."""
        self._sent.pop(name, None)
        self._shadowed.pop(name, None)

    def note_restart(self, kernel: Mapping[str, Any]) -> None:
        """The kernel's names can be sent again, but must not stand in for what the ranks had made of them."""
        self._sent = {name: digest for name, digest in self._sent.items() if name in self._assigned}
        for name in self._assigned:
            if isinstance(kernel.get(name), ModuleType):  # One import is as good as another.
                self.release(name)
        self.lost |= self._assigned
        self._read_by_functions.clear()


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def scan(source: str, filename: str) -> tuple[set[str], set[str], set[str]]:
    """Globals that a cell may read before it binds them, those its functions read, and those it binds."""
    read: set[str] = set()
    read_later: set[str] = set()
    bound: set[str] = set()
    surely_bound: set[str] = set()
    for statement in ast.parse(source, filename).body:
        known = set(surely_bound)
        for action, name in _accesses(compile(ast.Module([statement], []), filename, "exec")):
            if action == "STORE_NAME":
                known.add(name)
            elif name not in known:
                read.add(name)
                if action == "LOAD_GLOBAL" and isinstance(statement, ast.FunctionDef | ast.ClassDef):
                    read_later.add(name)
        bound |= known
        if not isinstance(statement, ast.If | ast.Try | ast.Match):
            surely_bound = known
    return read, read_later, bound


def _accesses(code: CodeType, nested: bool = False) -> Iterator[tuple[str, str]]:
    for instruction in dis.get_instructions(code):
        action = instruction.opname
        if isinstance(instruction.argval, CodeType):
            yield from _accesses(instruction.argval, nested=True)
        elif action in ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME"):
            yield action, instruction.argval
        elif action in ("STORE_NAME", "STORE_GLOBAL") and not nested:
            yield "STORE_NAME", instruction.argval
