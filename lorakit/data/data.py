"""What to train on: where the rows are, and what their columns mean."""

import codecs
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from lorakit.data.sources import Source, is_file, is_frame
from lorakit.errors import ConfigError, DataError, require_choice, require_count
from lorakit.files import StrPath
from lorakit.tasks.cells import as_label, as_messages, as_text
from lorakit.tasks.columns import Template

if TYPE_CHECKING:
    import pandas as pd

    from lorakit.data.preview import Preview
    from lorakit.weights.pretrained import Pretrained

ROLES = ("text", "label", "prompt", "response", "messages")
_TASKS: tuple[set[str], ...] = ({"text"}, {"text", "label"}, {"prompt", "response"}, {"messages"}, set())


@dataclass(frozen=True, eq=False, repr=False)
class Data:
    """Training rows, held-out rows, and the columns that pick the task.

    `train` is a file (CSV, TSV, JSON, JSONL, Parquet or text), a list of dicts, a DataFrame or a
    `datasets.Dataset`. `eval` is another, or the fraction of `train` to hold out, chosen by `split_seed`.

    - `text=`: language modelling.
    - `prompt=, response=`: instruction tuning, with loss from the response on.
    - `messages=`: chat, with loss on the assistant's turns.
    - `text=, label=`: classification.
    - none: any map-style dataset for your own `loss=`, batched by `collate`.

    `text`, `prompt` and `response` may be templates over several columns: `"{title}: {body}"`.
    Examples are cut at `max_length` tokens, or at the model's limit. `eval_limit` evaluates on a sample of
    that many rows. `encoding`, `delimiter` and `quoted` are needed only where a file is ambiguous.
    """

    train: Any
    eval: Any = None
    _: KW_ONLY
    text: str | None = None
    label: str | None = None
    prompt: str | None = None
    response: str | None = None
    messages: str | None = None
    max_length: int | None = None
    eval_limit: int | None = None
    split_seed: int = 0
    collate: Callable[[list[Any]], Any] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None

    def __post_init__(self) -> None:
        self._check_sources()
        self._check_columns()
        self._check_options()

    @property
    def roles(self) -> dict[str, str]:
        """The columns named, by what they are for."""
        return {role: getattr(self, role) for role in ROLES if getattr(self, role) is not None}

    def rows(self) -> "pd.DataFrame":
        """The training rows as read, with the columns as you named them, less any that `eval=` holds out."""
        import pandas as pd

        source = self.source(self.train)
        rows = [row.cells for row in source if row.cells]
        if not rows:
            raise DataError(f"{source.name} has no rows.")
        return pd.DataFrame([rows[index] for index in self.split(len(rows))[0]])

    def preview(self, model: "StrPath | Pretrained", *, rows: int = 3) -> "Preview":
        """The first examples as `model` sees them, with the tokens that carry loss marked."""
        from lorakit.data.preview import preview

        return preview(self, model, rows)

    def source(self, origin: Any, title: str = "the training data") -> Source:
        """`origin`, read with these columns and options."""
        columns: dict[str, Callable[[Any], Any]] = {}
        for role, spec in self.roles.items():
            if role in ("label", "messages"):
                columns.setdefault(spec, as_label if role == "label" else as_messages)
            else:
                columns.update(dict.fromkeys(Template(spec).columns, as_text))
        return Source(origin, columns, title, self.encoding, self.delimiter, self.quoted)

    def split(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The indices to train on and to hold out, among `count` rows of `train`."""
        held = max(round(count * self.eval), 1) if isinstance(self.eval, float) else 0
        if held and held >= count:
            raise DataError(f"eval={self.eval} of {count} rows leaves none to train on. Hold out less.")
        order = self._shuffled(count) if held else np.arange(count)
        return np.sort(order[held:]), np.sort(order[:held])

    def limit(self, indices: np.ndarray) -> np.ndarray:
        """At most `eval_limit` of them: a sample, since files are often sorted by label."""
        return indices[np.sort(self._shuffled(len(indices))[: self.eval_limit])]

    def _shuffled(self, count: int) -> np.ndarray:
        # Unlike NumPy's newer generators, this one promises the same numbers in every version.
        return np.random.RandomState(self.split_seed % 2**32).permutation(count)

    def _check_sources(self) -> None:
        if isinstance(self.eval, int | float) and not 0 < self.eval < 1:
            raise ConfigError(f"eval must be a source, or a fraction such as 0.1, not {self.eval!r}.")
        for name in ("train",) if self.eval is None or isinstance(self.eval, float) else ("train", "eval"):
            source = getattr(self, name)
            if is_file(source):
                object.__setattr__(self, name, os.fspath(source))
            elif isinstance(source, Mapping):
                raise ConfigError(
                    f"{name} is a {type(source).__name__}. Pick one split of it, as in dataset['train'], "
                    "or make a DataFrame of it if it holds columns."
                )
            elif not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
                raise ConfigError(
                    f"{name} must be a file, a list of dicts, a DataFrame or a dataset with a length, "
                    f"not a {type(source).__name__}."
                )

    def _check_columns(self) -> None:
        for role, spec in self.roles.items():
            if not isinstance(spec, str) or not spec.strip():
                raise ConfigError(f"{role} must be a column's name, not {spec!r}.")
        if set(self.roles) not in _TASKS:
            raise ConfigError(
                f"no task takes {' with '.join(f'{role}=' for role in self.roles)}. Name text=, "
                "text= with label=, prompt= with response=, or messages=."
            )
        self.source(self.train)  # reads the templates

    def _check_options(self) -> None:
        for name, minimum in (("max_length", 2), ("eval_limit", 1)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), minimum)
        require_count("split_seed", self.split_seed, 0)
        require_choice("quoted", self.quoted, (None, True, False))
        if self.collate is not None and not callable(self.collate):
            raise ConfigError(f"collate must be a function of a list of examples, not {self.collate!r}.")
        if self.delimiter is not None and (len(str(self.delimiter)) != 1 or self.delimiter in '"\r\n'):
            raise ConfigError(f"delimiter must be one character, such as ';', not {self.delimiter!r}.")
        try:
            codecs.lookup(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise ConfigError(f"there is no encoding {self.encoding!r}. Try one such as 'cp1251'.") from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Data):
            return NotImplemented
        return all(_same(getattr(self, field.name), getattr(other, field.name)) for field in fields(self))

    def __hash__(self) -> int:
        return hash(tuple(self.roles.items()))

    def __repr__(self) -> str:
        given = [(field.name, getattr(self, field.name), field.default) for field in fields(self)[1:]]
        options = [f"{name}={_brief(value)}" for name, value, default in given if not _same(value, default)]
        return f"Data({', '.join([_brief(self.train), *options])})"


def _same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    try:
        return bool(first.equals(second) if is_frame(first) else first == second)
    except (ValueError, RuntimeError):  # arrays and tensors compare element by element
        return False


def _brief(value: Any) -> str:
    in_memory = hasattr(value, "__len__") and not isinstance(value, str)
    return f"<{type(value).__name__} of {len(value):,} rows>" if in_memory else repr(value)
