"""A run folder, opened: its metrics, its views and its trained model.

The part of `Run` that needs only the logs: tables, views, the report and the dashboard.

From a run folder back to its experiment, its task, its held-out data and its weights.
"""

import copy
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lorakit.api.calls import counting_signals, in_callback, listed_prompts, listed_texts
from lorakit.api.export import export_adapter, export_model, untrained_adapter, whole_model
from lorakit.api.preflight import MOST_AUTO_CPU_RANKS, for_ranks, rank_count
from lorakit.checks import require_count
from lorakit.data.data import Data
from lorakit.data.fingerprint import examples_fingerprint
from lorakit.data.prepare import eval_examples, prepare, questions
from lorakit.ema.posthoc import PostHoc
from lorakit.engine import engine
from lorakit.engine.engine import warm_model
from lorakit.engine.experiment import Experiment
from lorakit.engine.loop import Best, evaluate_and_grade
from lorakit.engine.objective import Examples, Task
from lorakit.errors import (
    CheckpointError,
    ConfigError,
    DataError,
    LorakitError,
    RankError,
    brief_interrupt,
    some,
)
from lorakit.files import StrPath
from lorakit.formats.model_card import write_model_card
from lorakit.formats.spectra import spectra
from lorakit.models.pretrained import Pretrained, is_multimodal
from lorakit.models.tokenizer import model_text
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.parallel.model_tensors import trainable
from lorakit.ranks.pool import Ranks, already_on_ranks, warm_ranks
from lorakit.ranks.sharing import make_room
from lorakit.storage.checkpoints import SavedWeights, Weights, checkpoint_at, checkpoints, last_good
from lorakit.storage.folder import RunFolder
from lorakit.storage.identity import (
    changes_since,
    data_record,
    is_same_training_data,
    provenance,
    takes_lora_from_adapter,
)
from lorakit.storage.settings import flattened, from_plain, is_placeholder, with_paths_from
from lorakit.storage.writer import RunWriter, recover
from lorakit.tasks.table import restore_task
from lorakit.views import run_views
from lorakit.views.dashboard import Dashboard
from lorakit.views.progress import attending

if TYPE_CHECKING:
    import pandas as pd

    from lorakit.views.view import View


class LoggedRun:
    @property
    def metrics(self) -> "pd.DataFrame":
        """A row per finished step: step, loss, grad_norm (before clipping), lr, tokens, seconds."""
        return run_views.metrics(self._existing())

    @property
    def evals(self) -> "pd.DataFrame":
        """A row per evaluation during training: step, weights, loss and the other metrics."""
        return run_views.evals(self._existing())

    @property
    def samples(self) -> "pd.DataFrame":
        """A row per answer that `Experiment(samples=)` asked for: step, prompt, answer, expected."""
        return run_views.samples(self._existing())

    def dashboard(self) -> None:
        """Show the run's dashboard here, from any cell or kernel. It follows a live run until that ends."""
        Dashboard(self._existing()).follow()

    def report(self, file: StrPath) -> Path:
        """Write the settings, the curves and every view as one HTML file."""
        from lorakit.views.report import write_report

        return write_report(self._existing(), Path(file).expanduser())

    def shards(self) -> "View":
        """Which part of each parameter each rank holds."""
        return run_views.shards(self._existing())

    def gradients(self) -> "View":
        """Each rank's own gradient before the sync, and the common one after."""
        return run_views.gradients(self._existing())

    def drift(self) -> "View":
        """How far the EMA is from the live weights."""
        return run_views.drift(self._existing())

    def timeline(self) -> "View":
        """One step, a lane per rank, with each collective."""
        return run_views.timeline(self._existing())

    def memory(self) -> "View":
        """What takes each rank's memory."""
        return run_views.memory(self._existing())

    def _existing(self) -> RunFolder:
        raise NotImplementedError


_RUNS_THE_MODEL = ("model", "loss", "metrics", "weights", "data.collate")


def stored_experiment(folder: RunFolder) -> Experiment:
    """The experiment in run.json, unless running its model would take code."""
    settings = _stored_settings(folder, _RUNS_THE_MODEL) | {"optimizer": "adamw"}
    if is_placeholder(settings.get("grade")):  # Evaluations then go without that metric.
        del settings["grade"]
    return from_plain(Experiment, settings)


def _stored_model(folder: RunFolder) -> Pretrained | None:
    """Only its model, which may be had where the rest would take code."""
    return from_plain(
        Experiment, {"model": _stored_settings(folder, ("model",))["model"], "data": ()}
    ).pretrained


def _stored_settings(folder: RunFolder, wanted: tuple[str, ...]) -> dict[str, Any]:
    info = folder.info()
    if "experiment" not in info:
        raise ConfigError("this run was recorded from a loop of your own, so it has views but no model.")
    settings, flat = info["experiment"], flattened(info["experiment"])
    needed = [name for name in flat if name.startswith(wanted) and is_placeholder(flat[name])]
    # Whether to trust a model's code is the reader's decision, not the folder's.
    needed += [name for name in flat if name.endswith("trust_remote_code") and flat[name]]
    if needed:
        raise ConfigError(
            f"this run's {', '.join(needed)} can't come from its folder. "
            f"Reopen it with lk.Run({str(folder.path)!r}, experiment=exp)."
        )
    if takes_lora_from_adapter(info):  # PEFT's settings may name layers that this model lacks.
        del settings["lora"]
    if revision := info.get("model_revision"):  # The hub's branch may have moved on since.
        model = settings["model"]
        options = {"name": model} if isinstance(model, str) else model
        settings["model"] = options | {"revision": revision}
    return settings


def with_trained_class(info: Mapping[str, Any], experiment: Experiment) -> Experiment:
    """The experiment with the model class that the run trained, unless it names one itself."""
    pretrained = experiment.pretrained
    if pretrained is None or pretrained.model_class or "task" not in info:
        return experiment
    name = flattened(info["experiment"]).get("model.model_class")
    # The earliest runs built a multimodal checkpoint's language model with the auto class.
    is_earliest_causal = "made_from" not in info and info["task"]["kind"] in ("text", "instruction", "chat")
    if is_earliest_causal and is_multimodal(model_text(pretrained).config):
        name = "AutoModelForCausalLM"
    if name is None:
        return experiment
    return experiment.replace(model=pretrained.changed(model_class=name))


def layout_here(layout: Layout, trained_on: int, ranks: Ranks | None, device: str) -> Layout:
    """The run's layout if there are as many ranks as it `trained_on`, or else shards on those there are."""
    if ranks is not None or already_on_ranks():
        size = ranks.size if ranks else process.world_size()
        return (
            layout.resolved(size)
            if size == trained_on
            else replace(layout, replicate=1, shard=size, tensor=1)
        )
    if trained_on <= (torch.cuda.device_count() if device == "cuda" else MOST_AUTO_CPU_RANKS):
        return layout.resolved(trained_on)
    return replace(layout, replicate=1, shard="auto", tensor=1)


def stored_task(folder: RunFolder, experiment: Experiment) -> Task:
    return restore_task(
        folder.info()["task"],
        model=experiment.pretrained,
        loss=experiment.loss,
        metrics=experiment.metrics,
        collate=getattr(experiment.data, "collate", None),
    )


def task_for_export(folder: RunFolder, experiment: Experiment | None) -> Task | None:
    """An adapter can be exported with no base at hand, and then goes without its tokenizer."""
    if folder.info()["task"]["kind"] == "own":
        return None
    try:
        return restore_task(
            folder.info()["task"], model=experiment.pretrained if experiment else _stored_model(folder)
        )
    except ConfigError as error:
        print(f"The adapter goes without a tokenizer and stop tokens, since {error}")
        return None


def saved_weights(folder: RunFolder, weights: Weights, step: int | None = None) -> SavedWeights | None:
    """These weights at a checkpoint, by default the last, or None for the base model's."""
    if not isinstance(weights, PostHoc) and weights not in ("live", "ema", "base"):
        raise ConfigError(f"weights must be 'live', 'ema', 'base' or lk.PostHoc(...), not {weights!r}.")
    if weights == "base":
        return None
    if step is not None:
        return SavedWeights(checkpoint_at(folder.path, step), weights)
    checkpoint, notes = last_good(folder.path)
    if checkpoint is None:
        raise CheckpointError(
            f"{folder.path} has no checkpoint (it is {folder.status()[0]}). "
            "lk.train saves one at the end, at a stop, and each save_every steps."
        )
    status, last_step = folder.status()[0], folder.log("metrics").last().get("step", 0)
    if status == "running":
        notes.append(f"The run is still going, so this uses its checkpoint of step {checkpoint.step}.")
    elif status == "finished" and checkpoint.step < last_step and not notes:
        notes.append(
            f"The checkpoint of step {last_step} is gone, so this uses that of step {checkpoint.step}."
        )
    for note in notes:
        print(note)
    return SavedWeights(checkpoint, weights)


def best_step(folder: RunFolder) -> int:
    """By the run's `best=`, or else by the least held-out loss, among the steps that are saved."""
    goal, rows = folder.info().get("experiment", {}).get("best") or "min loss", folder.rows("evals")
    best, overall = (
        Best.of(goal, rows, among=steps) for steps in ([c.step for c in checkpoints(folder.path)], None)
    )
    if best.step is None:
        raise ConfigError(
            f"{folder.path} has no checkpoint with an evaluation's {best.metric}. "
            'Train with held-out data, eval_every= and best="min loss".'
        )
    if overall.step != best.step:
        print(f"Step {overall.step} had the best {best.metric}, but isn't saved. This is step {best.step}.")
    return best.step


def check_unchanged(folder: RunFolder, experiment: Experiment, *, for_base: bool) -> None:
    """Refuse a model that is no longer the one that trained, and say what else may alter a result."""
    changes = changes_since(folder.info(), provenance(experiment))
    if refused := [change.text for change in changes if change.kind == "config"]:
        raise ConfigError(
            f"the base model has changed since {folder.path} trained: {some(refused)}. Restore its config."
        )
    # With trained weights, the ranks compare the base's values themselves.
    for change in changes:
        if change.kind in ("code", "tokenizer") or (for_base and change.kind == "start"):
            print(f"Since this run trained, {change.text}.")


def held_out(folder: RunFolder, experiment: Experiment, task: Task, data: Any) -> Examples:
    """The examples of `data`, or if that is None the run's own held-out ones."""
    if data is None:
        own = experiment.data
        if not isinstance(own, Data) or own.eval is None:
            raise ConfigError("this run has no held-out data. Pass some, as in run.evaluate('test.jsonl').")
        if is_placeholder(own.train if isinstance(own.eval, float) else own.eval):
            raise ConfigError("the held-out data was in memory. Pass it, or reopen with experiment=.")
        examples = eval_examples(task, own)
        _check_held_out(folder, experiment, examples)
        return examples
    notes: list[str] = []
    examples = eval_examples(task, data, notes=notes)
    for note in notes:
        print(note)
    return examples


def _check_held_out(folder: RunFolder, experiment: Experiment, examples: Examples) -> None:
    stored = folder.info()["data"]
    if stored.get("held_out") == examples_fingerprint(examples, experiment.seed).digest:
        return
    is_known = "held_out" in stored  # The earliest runs know only their training data.
    if isinstance(experiment.data.eval, float):
        prepared = prepare(
            experiment.data, model=experiment.pretrained, loss=experiment.loss, seed=experiment.seed
        )
        if not is_same_training_data(stored, data_record(prepared)):
            # Other tokens from as many rows may only mean that lorakit now reads those rows better.
            if is_known or _rows(stored["counts"]) != _rows(prepared.counts):
                raise DataError(
                    f"the data has changed since {folder.path} was trained, so its split may hold out rows "
                    "that were trained on. Restore it, or pass other data, as in run.evaluate('test.jsonl')."
                )
            print("The data's tokens aren't those that this run trained on. Were its rows edited?")
    if is_known:
        print("The held-out examples aren't those that this run was evaluated on while it trained.")


def _rows(counts: Mapping[str, Mapping[str, int]]) -> list[int]:
    return [side["rows"] for side in counts.values()]


if TYPE_CHECKING:
    from lorakit.views.view import View

_WIDTHS = (0.02, 0.05, 0.08, 0.12, 0.16, 0.2, 0.25)


@contextmanager
def lorakit_errors_as_themselves() -> Iterator[None]:
    try:
        yield
    except RankError as error:
        if isinstance(error.cause, LorakitError):
            raise error.cause from None
        raise


class Run(LoggedRun):
    """A run folder, live or finished. Opening it starts no ranks and runs no code from it.

    Wherever `weights` is taken, it is `"live"`, `"ema"`, `"base"` or `lk.PostHoc(sigma_rel)`, at the
    last checkpoint or the one that `at` picked. If the experiment held functions, pass it as
    `experiment=` to run the model; its layout is then the one used. `ranks` or `device` say where; by
    default, where it trained if possible.
    """

    def __init__(
        self,
        path: StrPath,
        *,
        experiment: Experiment | None = None,
        ranks: Ranks | None = None,
        device: str | None = None,
    ) -> None:
        self._folder = RunFolder(path)
        recover(self._folder)
        self._folder.info()
        self._experiment, self._ranks, self._device = experiment, ranks, device
        self._directory = Path.cwd()  # Where the experiment's relative paths start.
        self._outcome: Future[None] | None = None
        self._writer: RunWriter | None = None
        self._step: int | None = None  # The checkpoint that results come from, if not the last.

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._folder.path

    @property
    def status(self) -> str:
        """`"running"`, `"finished"`, `"stopped"`, or `"failed"`, which includes that its processes died."""
        if self._never_started():
            return "failed"
        return self._existing().status()[0]

    @property
    def checkpoints(self) -> list[int]:
        """The steps that are saved."""
        return [checkpoint.step for checkpoint in checkpoints(self._existing().path)]

    def at(self, step: int | str) -> "Run":
        """The same run, with every result taken from the checkpoint of `step`, or from the `"best"` one."""
        moved = copy.copy(self)
        moved._step = checkpoint_at(self.path, best_step(self._existing()) if step == "best" else step).step
        return moved

    def wait(self, timeout: float | None = None) -> "Run":
        """Wait for the run to end, and return it. The caller of `train(wait=False)` gets its error here."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with (
            counting_signals([signal.SIGTERM] if self._outcome else []) as received,
            attending(self._folder, "waits"),
            brief_interrupt("The wait is over. The run goes on, unless Stop was pressed."),
        ):
            while self._is_going():
                if received:
                    self._folder.request_stop()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the run is still going after {timeout} s. Wait again, or stop it.")
                time.sleep(0.05)
        if self._outcome is not None:
            self._outcome.result()
        return self

    def stop(self) -> None:
        """Ask the run to finish its step, save and stop. It returns at once: `wait()` waits for the end."""
        if self.status == "running":
            self._folder.request_stop()
            print("Stopping after this step, and saving.")

    def adapter(self, weights: Weights = "live") -> dict[str, Tensor]:
        """The trained parameters, as whole tensors by name."""
        saved = self._saved(weights)
        if saved is None:
            return {
                name: parameter.detach().cpu()
                for name, parameter in trainable(self.model(weights, device="cpu")).items()
            }
        tensors = saved.tensors()
        return {name: tensors[name].clone() for name in saved.checkpoint.state["trainable"]}

    def model(self, weights: Weights = "live", *, device: str | None = None) -> nn.Module:
        """The whole model in this process, with its adapters, in eval mode, on `device` or the run's."""
        with process.using_device(device or ("cpu" if self._device_type() == "cpu" else "auto")):
            if process.device().type == "cuda":
                make_room()
            return whole_model(*self._reopen(weights))

    def evaluate(self, data: Any = None, weights: Weights = "live") -> dict[str, float]:
        """`loss`, `examples` and the other metrics, on the held-out data or on other rows like it."""
        experiment, task, saved = self._reopen_for_ranks(weights)
        examples = held_out(self._folder, experiment, task, data)
        asked = questions(experiment, task, examples, data) if experiment.grade else []
        return self._on_ranks(
            experiment, task, saved, evaluate_and_grade, for_ranks(experiment), examples, asked
        )

    def generate(self, prompt: Any, *, weights: Weights = "live", seed: int = 0, **options: Any) -> Any:
        """The answer to a prompt, formatted as in training, or a list of answers to a list of prompts.

        A prompt is a string, a dict of a template's columns, or a list of chat messages. `options` such
        as `max_new_tokens` and `do_sample` go to transformers. Decoding is greedy by default.
        """
        prompts, is_one = listed_prompts(prompt)
        answers = self._on_ranks(*self._reopen_for_ranks(weights), engine.generate, prompts, seed, options)
        return answers[0] if is_one else answers

    def predict(self, texts: Any, *, weights: Weights = "live") -> Any:
        """The label, labels or score of each text, as the data has them. For one text, just its own."""
        texts, is_one = listed_texts(texts)
        labels = self._on_ranks(*self._reopen_for_ranks(weights), engine.predict, texts)
        return labels[0] if is_one else labels

    def export(
        self,
        folder: StrPath,
        weights: Weights = "live",
        *,
        merge: bool = False,
        dtype: str | torch.dtype | None = None,
        rank: int | None = None,
    ) -> Path:
        """Write an adapter that PEFT loads. With `merge`, or after full fine-tuning, write a whole model.

        `dtype` is a whole model's: by default the run's, or `"base"` for its checkpoint's, or one such as
        `"bf16"`. `rank` keeps only that many of each update's largest singular values.
        """
        path, info = Path(folder).expanduser(), self._existing().info()
        has_adapters = "experiment" in info and info["experiment"]["lora"] is not None
        is_adapter = has_adapters and not merge
        if rank is not None:
            require_count("rank", rank)
            if not has_adapters or weights == "base":
                raise ConfigError("rank= cuts trained adapters, and these weights have none. Leave it out.")
        if is_adapter and dtype is not None:
            raise ConfigError("dtype= is for a whole model, and an adapter stays fp32. Pass merge=True too.")
        if is_adapter and (saved := self._saved(weights)):
            saved = replace(saved, rank=rank)
            task = task_for_export(self._folder, self._experiment and self._experiment_here())
            export_adapter(*saved.as_adapter(), path, task)
        else:
            experiment, task, saved = self._reopen(weights)
            saved = saved and replace(saved, rank=rank)
            if is_adapter:
                export_adapter(*untrained_adapter(experiment, task), path, task)
            else:
                export_model(experiment, task, saved, path, dtype)
        process.on_first_rank(lambda: write_model_card(path, self._folder, saved, is_adapter=is_adapter))
        return path

    def updates(self, weights: Weights = "live") -> "View":
        """Where the adapters changed the model, and how much of their rank they use. It loads the model."""
        from lorakit.views.updates import Updates

        return Updates(self._on_ranks(*self._reopen_for_ranks(weights), lambda model, _: spectra(model)))

    def ema_widths(self, widths: Sequence[float] = _WIDTHS, *, data: Any = None) -> "View":
        """Held-out loss against the width of a post-hoc EMA. Each width takes one evaluation."""
        import pandas as pd

        from lorakit.views.drift import ema_widths

        losses = [self.evaluate(data, PostHoc(width))["loss"] for width in widths]
        return ema_widths(pd.DataFrame({"sigma_rel": widths, "loss": losses}), self.evaluate(data)["loss"])

    def __repr__(self) -> str:
        is_gone = not (self._folder.holds_run() or self._never_started())
        at = "" if self._step is None else f" at step {self._step}"
        return f"<Run {str(self.path)!r}{at}: {'its folder is gone' if is_gone else self.status}>"

    def _never_started(self) -> bool:
        """Whether a background run failed before its first step. It then left no run of its own."""
        return self._writer is not None and self._writer.was_undone

    def _existing(self) -> RunFolder:
        if not self._never_started():
            self._folder.info()
        return self._folder

    def _is_going(self) -> bool:
        return self.status == "running" if self._outcome is None else not self._outcome.done()

    def _saved(self, weights: Weights) -> SavedWeights | None:
        return saved_weights(self._existing(), weights, self._step)

    def _reopen(self, weights: Weights) -> tuple[Experiment, Task, SavedWeights | None]:
        experiment = with_trained_class(self._folder.info(), self._experiment_here())
        check_unchanged(self._folder, experiment, for_base=weights == "base")
        saved = self._saved(weights)
        if experiment.micro_batch_size == "auto":
            experiment = experiment.replace(micro_batch_size=self._folder.info().get("micro_batch_size"))
        if saved is not None:  # "auto" may have meant another precision where it trained.
            experiment = experiment.replace(precision=saved.checkpoint.state["precision"])
        return experiment, stored_task(self._folder, experiment), saved

    def _reopen_for_ranks(self, weights: Weights) -> tuple[Experiment, Task, SavedWeights | None]:
        """If the ranks are still training, the checkpoint is chosen only once they are free."""
        if in_callback.get() and (already_on_ranks() or self._ranks_for(self._experiment_here()).is_busy):
            raise ConfigError(
                "a callback can't get a result from the ranks, which are busy with the run. To look between "
                "steps use lk.Trainer, or set eval_every= and samples=."
            )
        if self.status == "running" and (ranks := self._ranks_for(self._experiment_here())).is_busy:
            print("The ranks are busy. This waits for them, and then uses the run's latest checkpoint.")
            ranks.run(int)
        return self._reopen(weights)

    def _experiment_here(self) -> Experiment:
        info = self._folder.info()
        if self._experiment is None:
            experiment = stored_experiment(self._folder)
            return experiment.replace(
                layout=layout_here(experiment.layout, info["ranks"], self._ranks, self._device_type())
            )
        if Path.cwd() == self._directory:
            return self._experiment
        return with_paths_from(self._directory, self._experiment)

    def _ranks_for(self, experiment: Experiment) -> Ranks:
        if self._ranks is not None and not self._ranks.closed:
            return self._ranks
        return warm_ranks(rank_count(experiment.layout, self._device_type()), self._device_type())

    def _on_ranks(
        self,
        experiment: Experiment,
        task: Task,
        saved: SavedWeights | None,
        use: Callable[..., Any],
        *args: Any,
    ) -> Any:
        with lorakit_errors_as_themselves():
            return self._ranks_for(experiment).run(
                _with_model, for_ranks(experiment), task, saved, use, *args
            )[0]

    def _device_type(self) -> str:
        return self._device or (self._folder.info()["device"] if torch.cuda.is_available() else "cpu")


def _with_model(
    experiment: Experiment, task: Task, saved: SavedWeights | None, use: Callable[..., Any], *args: Any
) -> Any:
    with warm_model(experiment, task, saved or "base") as warm:
        return use(warm.model, task, *args)
