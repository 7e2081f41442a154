"""Many runs on the same warm ranks, and one view of them all."""

import dataclasses
import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lorakit.api.preflight import with_adapters_tokenizer
from lorakit.api.reopen import identity_with_data
from lorakit.api.run import Run
from lorakit.api.supervisor import Callback
from lorakit.api.train import train
from lorakit.data.data import Data
from lorakit.data.prepare import EarlierTask, Prepared, prepare
from lorakit.engine.experiment import Experiment
from lorakit.engine.optimizer import rate
from lorakit.errors import CheckpointError, ConfigError, nearest
from lorakit.files import StrPath
from lorakit.models.pretrained import Pretrained
from lorakit.parallel import process
from lorakit.ranks.pool import Ranks
from lorakit.storage import migrations
from lorakit.storage.checkpoints import checkpoints
from lorakit.storage.code_digest import function_label
from lorakit.storage.folder import RunFolder
from lorakit.storage.identity import describe, texts
from lorakit.storage.writer import RunWriter

if TYPE_CHECKING:
    from lorakit.views.view import View


def sweep(
    exp: Experiment,
    grid: Mapping[str, Iterable[Any]],
    out: StrPath | None = None,
    *,
    device: str = "auto",
    ranks: Ranks | None = None,
    callbacks: Sequence[Callback] = (),
) -> list[Run]:
    """Train every combination in `grid`, such as `{"lora.rank": [4, 16], "lr": [1e-3, 3e-3]}`.

    Each run gets a folder in `out`, named for its values. A run that fails is reported and the others go
    on; stopping one ends the sweep. The same call again skips finished runs and resumes the rest.
    """
    variants = [(values, _with_values(exp, values)) for values in _combinations(grid)]
    if out is None:  # Named for the experiment and its data, so that the same call finds its runs again.
        out = Path(
            "runs", f"sweep-{_digest((describe(exp), identity_with_data(exp, _prepared(exp)).train_digest))}"
        )
    runs, names = [], set[str]()
    for number, (values, variant) in enumerate(variants, start=1):
        name = _folder_name(values)
        # Different values, such as two datasets, may give the same name.
        folder = RunFolder(Path(out, f"{name}-{number}" if name in names else name))
        names.add(name)
        title = f"Run {number} of {len(variants)}, {folder.path.name}"
        if process.on_first_rank(partial(_is_done, folder, variant)):
            _say(f"{title}, is finished already.")
        else:
            _say(title)
            try:
                train(variant, folder.path, device=device, ranks=ranks, resume=True, callbacks=callbacks)
            except Exception as error:
                _say(f"{title}, failed: {error}")
                process.on_first_rank(partial(_record_failure, folder, variant, error))
        runs.append(Run(folder.path, experiment=variant, ranks=ranks))
        if runs[-1].status == "stopped":
            break
    return runs


def compare(runs: Iterable[Run | StrPath]) -> "View":
    """The runs' curves, and a table of what differed between them, with quality, speed and memory."""
    from lorakit.views.compare import RunComparison

    return RunComparison([RunFolder(run.path if isinstance(run, Run) else run) for run in runs])


def _combinations(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    choices = {
        name: list(v) if isinstance(v, Iterable) and not isinstance(v, str) else []
        for name, v in grid.items()
    }
    if empty := [name for name, values in choices.items() if not values]:
        raise ConfigError(f"the grid needs a list of values for {empty[0]!r}, not {grid[empty[0]]!r}.")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def _with_values(holder: Any, values: Mapping[str, Any]) -> Any:
    known = [field.name for field in dataclasses.fields(holder)] if dataclasses.is_dataclass(holder) else []
    changes = {name: value for name, value in values.items() if "." not in name}
    for name in dict.fromkeys(dotted.partition(".")[0] for dotted in values):
        if name not in known:
            raise ConfigError(
                f"{holder!r:.40} has no setting {name!r} to sweep. Nearest: {nearest(name, known)}."
            )
        if inner := {k.partition(".")[2]: v for k, v in values.items() if k.startswith(f"{name}.")}:
            part = changes.get(name, getattr(holder, name))
            changes[name] = _with_values(
                Pretrained(part) if name == "model" and isinstance(part, str) else part, inner
            )
    if isinstance(holder, Pretrained):
        return holder.changed(**changes)
    return (
        holder.replace(**changes)
        if isinstance(holder, Experiment)
        else dataclasses.replace(holder, **changes)
    )


def _folder_name(values: Mapping[str, Any]) -> str:
    plain = (
        ",".join(f"{name}={function_label(v) if callable(v) else v}" for name, v in values.items()) or "run"
    )
    safe = re.sub(r"[^\w.,=+-]+", "_", plain)[:80]
    return safe if safe == plain else f"{safe}-{_digest(plain)}"


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _is_done(folder: RunFolder, variant: Experiment) -> bool:
    """Whether the folder has this variant's result. Steps that a fresh run wouldn't take are refused."""
    if not folder.holds_run():
        return False
    saved, is_finished = checkpoints(folder.path), folder.status()[0] == "finished"
    if not (saved or is_finished):
        return False
    info = folder.info()
    if "experiment" not in info:
        raise ConfigError(f"{folder.path} was recorded from a loop of your own. Give the sweep a new out=.")
    if not saved:
        raise CheckpointError(
            f"{folder.path} has lost its checkpoints. Delete that folder to train it again."
        )
    variant = with_adapters_tokenizer(variant)
    prepared = _prepared(variant, migrations.earlier_task(info))
    refused = texts(identity_with_data(variant, prepared).differences_from(info), "sweep", "refuse")
    taken, was, now = range(1, saved[-1].step + 1), info["steps"], variant.last_step(len(prepared.train))
    if len(taken) > now:
        refused.append(f"the steps were cut to {now}, and it has taken {len(taken)}")
    elif was != now and any(rate(variant, step, was) != rate(variant, step, now) for step in taken):
        refused.append(f"the steps went from {was} to {now}, which changes the rates of those that it took")
    if refused:
        raise ConfigError(
            f"since {folder.path} was trained, {'; '.join(refused)}. "
            "Give the sweep a new out=, or delete that folder."
        )
    # A Trainer may finish a run before its last step.
    return is_finished and was == now and (len(taken) == now or bool(variant.patience))


def _prepared(exp: Experiment, earlier: EarlierTask = None) -> Prepared:
    return prepare(exp, Data.of(exp.data), earlier=earlier)


def _record_failure(folder: RunFolder, variant: Experiment, error: Exception) -> None:
    """A run that failed before its first step has left no folder, but the sweep has to show it."""
    if not folder.holds_run():
        RunWriter(folder).record_failure({"experiment": describe(variant)}, error)


def _say(text: str) -> None:
    if process.rank() == 0:
        print(text)
