"""`%%ranks N` in the kernel: a cell that runs on every rank, with variables that last from cell to cell.

`scan` finds the names that a cell reads, `SentVariables` knows which of them the ranks already have, and
`_Namespace` sends the rest with the cell. `cell.py` runs it on the ranks.
"""

import ast
import dis
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from lorakit.errors import ConfigError, LorakitError, RankError
from lorakit.ranks import forkserver
from lorakit.ranks.pool import Ranks, warm_ranks
from lorakit.ranks.serialization import HUGE_BYTES, serialize

_USAGE = "%%ranks N [--device auto|cpu|cuda] [--stall-after SECONDS]"
_OPTION = re.compile(r"""(?:--)?(device|stall[-_]after)[ =]+["']?([\w.]+)["']?""")
_LOST = "The ranks had `{}`, but they were restarted since. "
_ASSIGN_AGAIN = "Run the %%ranks cell that assigned it again."
_START_OVER = "Run this cell once more to start from the kernel's value."
_namespaces: dict[tuple[int, str], "_Namespace"] = {}  # The most recently used comes last.


def load_ipython_extension(shell: Any) -> None:
    """Register `%%ranks`. IPython calls this for `%load_ext lorakit`."""

    def ranks(line: str, cell: str) -> None:
        """Run the cell on N ranks: `%%ranks N [--device auto|cpu|cuda] [--stall-after SECONDS]`.

        Their variables last from cell to cell. The kernel's are sent when the cell reads them, and
        `lk.fetch("name")` brings the ranks' back.
        """
        try:
            _choose_namespace(line, shell).run(cell)
        except SyntaxError as error:
            raise error.with_traceback(None) from None
        except LorakitError as error:
            # The message has the ranks' traceback, and the kernel's would show only this file.
            error._render_traceback_ = functools.partial(list, [f"{type(error).__name__}: {error}"])  # type: ignore[method-assign]
            raise

    shell.register_magic_function(ranks, magic_kind="cell")


def fetch(name: str) -> list[Any]:
    """The variable `name` of the latest `%%ranks` cell's ranks: a list, with None where a rank has none."""
    if not _namespaces:
        raise ConfigError(f"There is no `{name}` to fetch: no %%ranks cell has run yet.")
    return list(_namespaces.values())[-1].fetch(name)


def _choose_namespace(line: str, shell: Any) -> "_Namespace":
    line = line.partition("#")[0]
    options = {name.replace("-", "_"): value for name, value in _OPTION.findall(line)}
    count, device = next(reversed(_namespaces), (2, "auto"))
    try:
        if rest := _OPTION.sub("", line).strip():
            count, device = int(rest), "auto"
        stall_after = float(options["stall_after"]) if "stall_after" in options else None
    except ValueError:
        raise ConfigError(f"Can't read `%%ranks {line.strip()}`. Write `{_USAGE}`.") from None
    ranks = warm_ranks(count, options.get("device", device), keep_state=True)
    ranks.stall_after = stall_after
    key = (count, ranks.device)
    namespace = _namespaces[key] = _namespaces.pop(key) if key in _namespaces else _Namespace(shell, ranks)
    namespace.ranks = ranks
    return namespace


class _Namespace:
    """The kernel's side of the ranks' variables. It outlives the processes, to report what was lost."""

    def __init__(self, shell: Any, ranks: Ranks) -> None:
        self.shell, self.ranks = shell, ranks
        self.variables = SentVariables()
        self.pids: list[int] = []

    def run(self, text: str) -> None:
        from lorakit.ranks import cell

        forkserver.preload([cell.__name__])
        source = "\n" + self.shell.transform_cell(text)  # The first line was `%%ranks`.
        filename = self.shell.compile.cache(source, self._cell_number())
        reads, read_later, binds = scan(source, filename)
        reports: list[Any] = [None]
        while None in reports:  # It is sent again if the ranks were replaced before it reached them.
            self._check_for_restart()
            kernel = self._kernel_variables()
            digests = self.variables.to_send(reads, read_later, kernel)
            # They are pickled together, so that a model and its optimizer still share parameters.
            values = serialize({f"`{name}`": kernel[name] for name in digests})
            if len(values.data) > HUGE_BYTES:
                print(f"Copying {len(values.data) / 2**20:,.0f} MB to every rank: {', '.join(digests)}")
            # After a restart, a cell such as `model = shard(model)` has to start from the kernel's value.
            restartable = self.variables.lost & reads & binds & kernel.keys()
            notes = {
                name: _LOST.format(name) + (_START_OVER if name in restartable else _ASSIGN_AGAIN)
                for name in self.variables.lost
            }
            request = cell.Cell(source, filename, self.pids, list(digests), values, reads, binds, notes)
            try:
                reports = self.ranks.run(cell.run, request)
            except (RankError, KeyboardInterrupt):
                if self.ranks.pids == self.pids:
                    self._record_and_show(self.ranks.run(cell.report), digests, reads)
                else:
                    self.variables.record_assigned(binds, reads - digests.keys(), kernel)
                for name in restartable & self.variables.lost:
                    self.variables.release(name)
                raise
        self._record_and_show(reports, digests, reads)

    def fetch(self, name: str) -> list[Any]:
        from lorakit.ranks import cell

        if self.ranks.closed:
            raise ConfigError(f"There is no `{name}` to fetch: the ranks were shut down.")
        found = self.ranks.run(cell.read, name)
        self._check_for_restart()
        if not any(found):
            lost = name in self.variables.lost
            raise ConfigError(_LOST.format(name) + _ASSIGN_AGAIN if lost else f"No rank has `{name}`.")
        values = Fetched(variables.get(name) for variables in found)
        values.name = name
        return values

    def _record_and_show(self, reports: list[Any], digests: dict[str, bytes], reads: set[str]) -> None:
        from lorakit.ranks import cell

        arrived = set(digests).intersection(*(each.received for each in reports))
        self.variables.record_sent({name: digests[name] for name in arrived})
        assigned = set().union(*(each.assigned for each in reports))
        self.variables.record_assigned(assigned, reads, self._kernel_variables())
        cell.show(reports)

    def _check_for_restart(self) -> None:
        if (pids := self.ranks.pids) != self.pids:
            self.pids = pids
            self.variables.record_restart(self._kernel_variables())

    def _kernel_variables(self) -> dict[str, Any]:
        variables, hidden = self.shell.user_ns, self.shell.user_ns_hidden
        return {k: v for k, v in list(variables.items()) if k not in hidden or hidden[k] is not v}

    def _cell_number(self) -> int:
        return len(self.shell.user_ns.get("In", ())) - 1


class Fetched(list):
    """The ranks' values of `name`. Its type keeps `x = lk.fetch("x")` from being sent back as their `x`."""

    name = ""


class SentVariables:
    """The kernel's record of which variables one set of ranks has received, assigned or lost in a restart."""

    def __init__(self) -> None:
        self.lost: set[str] = set()
        self._assigned: set[str] = set()
        self._sent: dict[str, bytes] = {}
        # Kernel variables whose names the ranks have assigned. They may be huge, so they aren't hashed, and
        # are sent again only when the kernel binds the name to another object.
        self._shadowed: dict[str, Callable[[], Any]] = {}
        self._read_by_functions: set[str] = set()

    def to_send(self, read: set[str], read_later: set[str], kernel: Mapping[str, Any]) -> dict[str, bytes]:
        """The digests of the variables that a cell reads and that are new or changed in the kernel."""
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

    def record_sent(self, digests: Mapping[str, bytes]) -> None:
        self._sent.update(digests)
        self._assigned -= digests.keys()
        self.lost -= digests.keys()
        for name in digests:
            self._shadowed.pop(name, None)

    def record_assigned(self, names: Iterable[str], read: set[str], kernel: Mapping[str, Any]) -> None:
        """The ranks keep their own values of these names until the kernel's values change."""
        for name in names:
            self._assigned.add(name)
            self.lost.discard(name)
            # A digest is up to date only if this cell read the name.
            if name in kernel and not (name in read and name in self._sent):
                self._sent.pop(name, None)
                self._shadowed[name] = _reference(kernel[name])

    def release(self, name: str) -> None:
        """Let the kernel's `name` be sent again."""
        self._sent.pop(name, None)
        self._shadowed.pop(name, None)

    def record_restart(self, kernel: Mapping[str, Any]) -> None:
        """Send the kernel's variables again, but not in place of a value that the ranks had assigned."""
        self._sent = {name: digest for name, digest in self._sent.items() if name in self._assigned}
        for name in self._assigned:
            if isinstance(kernel.get(name), ModuleType):  # A module is the same wherever it was imported.
                self.release(name)
        self.lost |= self._assigned
        self._read_by_functions.clear()


def _reference(value: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def scan(source: str, filename: str) -> tuple[set[str], set[str], set[str]]:
    """The globals that a cell may read before binding them, that its functions read, and that it binds."""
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
