"""`lk.Data`: where the rows are, and what their columns mean."""

import codecs
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from lorakit.checks import Settings, require_choice, require_count, require_number, suggesting_names
from lorakit.data.prepare import split_dataset
from lorakit.data.preview import Preview, preview
from lorakit.data.sources import Source, is_file, is_frame, lists_files
from lorakit.data.split import held_out_rows
from lorakit.errors import ConfigError, DataError
from lorakit.files import FileList, StrPath
from lorakit.models.pretrained import Pretrained
from lorakit.tasks.chat.messages import default_columns, picture_columns
from lorakit.tasks.chat.pictures import as_pictures_if_any
from lorakit.tasks.columns import RequiredColumns, Template, as_text
from lorakit.tasks.media import SUFFIXES, map_files
from lorakit.tasks.table import CONSTANT_ROLES, TASKS, Columns, cell_readers, optional_roles, tasks_taking

if TYPE_CHECKING:
    import pandas as pd

# Keywords of apply_chat_template that aren't the template's.
_NOT_TEMPLATE_OPTIONS = frozenset(
    """
    conversation conversations messages chat_template add_generation_prompt continue_final_message tokenize
    padding truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs
    """.split()  # noqa: SIM905
)


@suggesting_names
@dataclass(frozen=True, eq=False, repr=False)
class Data(Columns, Settings):
    """Training rows, held-out rows, and the columns that pick the task.

    `train` is a file (CSV, TSV, JSON, JSONL or text, gzipped or not; Parquet; Excel), a folder, a glob or a
    list of files; or a list of dicts, a DataFrame or a `datasets.Dataset`. `eval` is another, or the fraction
    of `train` to hold out, chosen by `split_seed`. Rows with the same prompt or text stay on one side.

    - `text=`: language modelling.
    - `prompt=, response=`: instruction tuning, with loss on the response. Each is text or messages.
    - `messages=`: chat, with loss on the assistant's turns.
    - `prompt=, chosen=, rejected=`: preference tuning by DPO. With no `prompt=`, it is their common start.
    - `prompt=` alone: prompts for a `Trainer` that samples answers and steps on their rewards.
    - `text=, label=`: classification, or with lists of labels multi-label classification.
    - `text=, score=`: regression.
    - `image=, label=`: picture classification.
    - `audio=, text=`: speech recognition with Whisper. `language` is a language's name or code, or a column.
    - `image=` or `video=`, with `caption=`: diffusion, with a diffusers pipeline. The source may be
      a folder of such files. `resolution` and `frames` set the size that they train at. `default_caption`
      serves rows that have none, and `caption_dropout` is the share of examples that train without theirs.
    - none: any map-style dataset for your own `loss=`, batched by `collate`.

    `tools=`, `system=` and `history=` name columns of a chat's tools, system prompt and earlier turns.
    `image=` names the column of its pictures, each cell with one or a list. Columns of those names, and
    `images`, are used unless you pass `""`. `template_options` go to the chat template.

    `text`, `prompt`, `response` and `system` may be templates over several columns: `"{title}: {body}"`.
    Examples are cut at `max_length` tokens, or at the model's limit, but language modelling covers a longer
    text in windows. `eval_limit` evaluates on a sample of that many rows. `encoding`, `delimiter` and
    `quoted` are needed only where a file is ambiguous.
    """

    train: Any
    eval: Any = None
    _: KW_ONLY
    template_options: Mapping[str, Any] | None = None
    max_length: int | None = None
    eval_limit: int | None = None
    split_seed: int = 0
    collate: Callable[[list[Any]], Any] | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    resolution: int | None = None
    frames: int | None = None
    default_caption: str | None = None
    caption_dropout: float = 0.0

    def __post_init__(self) -> None:
        self._check_sources()
        self._check_columns()
        self._check_options()
        if self.template_options is not None:
            self._check_template_options()

    @classmethod
    def of(cls, source: Any, roles: Mapping[str, Any] | None = None) -> "Data":
        """A `Data` or a bare source, with these `roles` unless it names its own columns."""
        data = source if isinstance(source, Data) else cls(source)
        return replace(data, **roles) if roles and not data.roles else data

    def rows(self, *, held_out: bool = False) -> "pd.DataFrame":
        """The rows to train on, or those that `eval=` holds out, as read and with the columns as named.

        A picture, a video or a sound is its file's `Path`. `eval_limit` isn't applied.
        """
        import pandas as pd

        if held_out and self.eval is None:
            raise ConfigError("this data has no held-out rows. Pass eval= a source or a fraction.")
        data = replace(self, train=_as_files(self.train), eval=_as_files(self.eval))
        is_split = isinstance(self.eval, float)
        has_own_source = held_out and not is_split
        source = data.source(data.eval, "the held-out data") if has_own_source else data.training_source()
        rows = [row.cells for row in source if row.cells]
        if not rows:
            raise DataError(f"{source.name} has no rows.")
        for note in source.notes(source.file_notes):
            print(note)
        if is_split:
            trained, kept_out = split_dataset(data, rows)
            rows = [rows[index] for index in (kept_out if held_out else trained)]
        with_paths = partial(map_files, attrgetter("path"))
        return pd.DataFrame({name: with_paths(cell) for name, cell in row.items()} for row in rows)

    def preview(self, model: StrPath | Pretrained, *, rows: int = 3) -> Preview:
        """The first examples as `model` sees them, with the tokens that carry loss marked."""
        return preview(self, model, rows)

    def source(self, origin: Any, title: str = "the training data") -> Source:
        """`origin`, read with these columns and options."""
        wanted = RequiredColumns(accounts_for_others=bool(self.prompt or self.messages or self.chosen))
        readers = cell_readers(self.roles)
        for role, spec in self.roles.items():
            columns = wanted.optional if role in optional_roles(self.roles) else wanted.required
            if spec and role in CONSTANT_ROLES:
                wanted.unnamed[spec] = as_text
            elif spec and role in readers:
                columns.setdefault(spec, readers[role])
            elif spec:
                columns.update(dict.fromkeys(Template(spec).columns, as_text))
        for role, names in default_columns(self.roles).items():
            read = cell_readers({role: role}).get(role, as_text)
            wanted.unnamed.update(dict.fromkeys(names, read))
        media = next((role for role in SUFFIXES if self.roles.get(role)), None)
        if pictures := picture_columns(self.roles):
            wanted.unnamed.update(dict.fromkeys(() if media else pictures, as_pictures_if_any))
            media = "image"
        return Source(
            origin,
            wanted,
            title,
            self.encoding,
            self.delimiter,
            self.quoted,
            media=media,
            is_chat=bool(pictures),
        )

    @property
    def task_options(self) -> dict[str, Any]:
        """The options that are set, of those that only some tasks take."""
        names = {name for task in TASKS for name in task.takes_options}
        return {
            each.name: value
            for each in fields(self)
            if each.name in names and (value := getattr(self, each.name)) != each.default
        }

    def training_source(self) -> Source:
        """`train`, without the files that are held out."""
        held_out = self.source(self.eval).files.paths if is_file(self.eval) else []
        return replace(self.source(self.train), held_out={path.resolve() for path in held_out})

    def split(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices to train on and to hold out, among the rows of `train`, which have these `keys`."""
        count = len(keys)
        if (wanted := max(round(count * self.eval), 1)) >= count:
            raise DataError(f"eval={self.eval} of {count} rows leaves none to train on. Hold out less.")
        held_out = np.sort(held_out_rows(keys, self._shuffled(count), wanted))
        return np.delete(np.arange(count), held_out), held_out

    def limit(self, indices: np.ndarray) -> np.ndarray:
        """At most `eval_limit` of them: a sample, since files are often sorted by label."""
        return indices[np.sort(self._shuffled(len(indices))[: self.eval_limit])]

    def _shuffled(self, count: int) -> np.ndarray:
        # Unlike NumPy's newer generators, this one promises the same numbers in every version.
        return np.random.RandomState(self.split_seed % 2**32).permutation(count)

    def _check_sources(self) -> None:
        if isinstance(self.eval, int | float) and not 0 < self.eval < 1:
            raise ConfigError(f"eval must be a source, or a fraction such as 0.1, not {self.eval!r}.")
        names = ["train"] if isinstance(self.eval, float | None) else ["train", "eval"]
        for name in names:
            source = getattr(self, name)
            if isinstance(source, str | os.PathLike):
                object.__setattr__(self, name, os.fspath(source))
            elif self.roles and lists_files(source):  # with no columns, paths may be a dataset's examples
                object.__setattr__(self, name, FileList(map(os.fspath, source)))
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
            if not isinstance(spec, str) or not (
                spec.strip() or (spec == "" and role in optional_roles(self.roles))
            ):
                raise ConfigError(f"{role} must be a column's name, not {spec!r}.")
        if self.roles:
            tasks_taking(self.roles)
        self.source(self.train)  # reads the templates

    def _check_options(self) -> None:
        for name, minimum in (("max_length", 2), ("eval_limit", 1), ("resolution", 1), ("frames", 1)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), minimum)
        require_number("caption_dropout", self.caption_dropout, 0, below=1)
        if not isinstance(self.default_caption, str | None):
            raise ConfigError(f"default_caption must be a string, not {self.default_caption!r}.")
        taken = (
            {name for task in tasks_taking(self.roles) for name in task.takes_options} if self.roles else ()
        )
        if unused := [name for name in self.task_options if name not in taken]:
            raise ConfigError(f"{unused[0]} is for image= or video= with a diffusers pipeline. Leave it out.")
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

    def _check_template_options(self) -> None:
        options = self.template_options
        if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
            raise ConfigError(
                f'template_options must be a dict such as {{"enable_thinking": False}}, not {options!r}.'
            )
        if options and not (self.prompt or self.messages or self.chosen):
            raise ConfigError(
                "template_options are for a chat template. Name messages=, or prompt= and response=."
            )
        if reserved := sorted(options.keys() & _NOT_TEMPLATE_OPTIONS):
            raise ConfigError(
                f"template_options can't set {reserved[0]}, which isn't the template's. Leave it out."
            )
        try:  # a copy, as run.json will hold it
            object.__setattr__(self, "template_options", json.loads(json.dumps(dict(options))))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"template_options must hold only what JSON can: {error}.") from None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Data):
            return NotImplemented
        return all(_same(getattr(self, field.name), getattr(other, field.name)) for field in fields(self))

    def __hash__(self) -> int:
        return hash(tuple(self.roles.items()))

    def __repr__(self) -> str:
        defaults = {"eval": None} | {each.name: each.default for each in fields(self) if each.name != "train"}
        changed = [name for name, default in defaults.items() if not _same(getattr(self, name), default)]
        options = [f"{name}={_brief(getattr(self, name))}" for name in changed]
        return f"Data({', '.join([_brief(self.train), *options])})"


def _as_files(source: Any) -> Any:
    return FileList(map(os.fspath, source)) if lists_files(source) else source


def _same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    try:
        return bool(first.equals(second) if is_frame(first) else first == second)
    except (ValueError, RuntimeError):  # arrays and tensors compare element by element
        return False


def _brief(value: Any) -> str:
    in_memory = hasattr(value, "__len__") and not isinstance(value, str | FileList | dict)
    return f"<{type(value).__name__} of {len(value):,} rows>" if in_memory else repr(value)
