"""`%%ranks N`: a cell that runs on every rank, in a namespace that lasts from cell to cell."""

import functools
import re
from typing import Any

from lorakit.errors import ConfigError, LorakitError, RankError
from lorakit.notebook.variables import Fetched, SentVariables, scan
from lorakit.ranks.pool import Ranks
from lorakit.ranks.serialization import HUGE_BYTES, serialize
from lorakit.ranks.warm import warm_ranks

_USAGE = "%%ranks N [--device auto|cpu|cuda] [--stall-after SECONDS]"
_OPTION = re.compile(r"""(?:--)?(device|stall[-_]after)[ =]+["']?([\w.]+)["']?""")
_LOST = "The ranks had `{}`, but they were restarted since. "
_ASSIGN_AGAIN = "Run the %%ranks cell that assigned it again."
_START_OVER = "Run this cell once more to start from the kernel's value."
_namespaces: dict[tuple[int, str], "_Namespace"] = {}  # The one used last comes last.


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
            # The kernel's own frames would only show the way through this file.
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
    space = _namespaces[key] = _namespaces.pop(key) if key in _namespaces else _Namespace(shell, ranks)
    space.ranks = ranks
    return space


class _Namespace:
    """A namespace on ranks, seen from the kernel. It outlives the processes, to tell what went with them."""

    def __init__(self, shell: Any, ranks: Ranks) -> None:
        self.shell, self.ranks = shell, ranks
        self.names = SentVariables()
        self.pids: list[int] = []

    def run(self, text: str) -> None:
        from lorakit.notebook import cell  # It needs IPython, which only a notebook is sure to have.

        source = "\n" + self.shell.transform_cell(text)  # The first line was `%%ranks`.
        filename = self.shell.compile.cache(source, self._cell_number())
        reads, read_later, binds = scan(source, filename)
        reports: list[Any] = [None]
        while None in reports:  # Again, if the ranks were replaced just before the cell reached them.
            self._notice_restart()
            kernel = self._kernel_variables()
            digests = self.names.to_send(reads, read_later, kernel)
            # Serialized together, so that they still share their parts.
            values = serialize({f"`{name}`": kernel[name] for name in digests})
            if len(values.data) > HUGE_BYTES:
                print(f"Copying {len(values.data) / 2**20:,.0f} MB to every rank: {', '.join(digests)}")
            # A cell such as `model = shard(model)` can only assign its name again from the kernel's.
            remade = self.names.lost & reads & binds & kernel.keys()
            absent = {
                name: _LOST.format(name) + (_START_OVER if name in remade else _ASSIGN_AGAIN)
                for name in self.names.lost
            }
            order = cell.Cell(source, filename, self.pids, list(digests), values, reads, binds, absent)
            try:
                reports = self.ranks.run(cell.run, order)
            except (RankError, KeyboardInterrupt):
                if self.ranks.pids == self.pids:
                    self._take(self.ranks.run(cell.report), digests, reads)
                else:
                    self.names.note_assigned(binds, reads - digests.keys(), kernel)
                for name in remade & self.names.lost:
                    self.names.release(name)
                raise
        self._take(reports, digests, reads)

    def fetch(self, name: str) -> list[Any]:
        from lorakit.notebook import cell

        if self.ranks.closed:
            raise ConfigError(f"There is no `{name}` to fetch: the ranks were shut down.")
        found = self.ranks.run(cell.read, name)
        self._notice_restart()
        if not any(found):
            lost = name in self.names.lost
            raise ConfigError(_LOST.format(name) + _ASSIGN_AGAIN if lost else f"No rank has `{name}`.")
        values = Fetched(variables.get(name) for variables in found)
        values.name = name
        return values

    def _take(self, reports: list[Any], digests: dict[str, bytes], reads: set[str]) -> None:
        from lorakit.notebook import outputs

        arrived = set(digests).intersection(*(each.received for each in reports))
        self.names.note_sent({name: digests[name] for name in arrived})
        assigned = set().union(*(each.assigned for each in reports))
        self.names.note_assigned(assigned, reads, self._kernel_variables())
        outputs.show(reports)

    def _notice_restart(self) -> None:
        if (pids := self.ranks.pids) != self.pids:
            self.pids = pids
            self.names.note_restart(self._kernel_variables())

    def _kernel_variables(self) -> dict[str, Any]:
        variables, hidden = self.shell.user_ns, self.shell.user_ns_hidden
        return {k: v for k, v in list(variables.items()) if k not in hidden or hidden[k] is not v}

    def _cell_number(self) -> int:
        return len(self.shell.user_ns.get("In", ())) - 1
