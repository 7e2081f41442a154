"""A run folder, opened: its metrics, its views and its trained model."""

import copy
import inspect
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lorakit.api import reopen
from lorakit.api.calls import ModelCalls, ModelOnRanks, counting_signals, lorakit_errors_as_themselves
from lorakit.api.export import (
    export_adapter,
    export_file,
    export_model,
    untrained_adapter,
    whole_model,
    write_card,
)
from lorakit.api.jobs import call_stored, for_ranks, wait_for_turn
from lorakit.api.preflight import download_for_ranks, rank_count
from lorakit.api.supervisor import in_callback
from lorakit.checks import require_choice, require_count, require_known
from lorakit.ema.posthoc import PostHoc
from lorakit.engine.engine import Engine, WeightChoice
from lorakit.engine.evaluation import HeldOut
from lorakit.engine.experiment import Experiment
from lorakit.errors import ConfigError, brief_interrupt
from lorakit.files import StrPath
from lorakit.formats.hub_upload import require_login, upload
from lorakit.formats.model_card import base_source
from lorakit.formats.spectra import spectra
from lorakit.parallel import process
from lorakit.parallel.model_tensors import trainable
from lorakit.ranks.pool import Ranks, already_on_ranks, warm_ranks
from lorakit.ranks.rank_state import make_room
from lorakit.storage.checkpoints import SavedWeights, Weights, checkpoint_at, checkpoints
from lorakit.storage.folder import RunFolder
from lorakit.storage.settings import with_paths_from
from lorakit.storage.writer import RunWriter, recover
from lorakit.tasks.table import Task
from lorakit.views import run_views, tables
from lorakit.views.dashboard import Dashboard
from lorakit.views.drift import Drift, Widths
from lorakit.views.gradients import Gradients
from lorakit.views.memory import Memory
from lorakit.views.progress import attending
from lorakit.views.replay.view import Replay
from lorakit.views.timeline import Timeline

if TYPE_CHECKING:
    import pandas as pd

    from lorakit.views.view import View

_WIDTHS = (0.02, 0.05, 0.08, 0.12, 0.16, 0.2, 0.25)


class Run(ModelCalls):
    """A run folder, live or finished. Opening it starts no ranks and runs no code from it.

    Wherever `weights` is taken, it is `"live"`, `"ema"` or `lk.PostHoc(sigma_rel)`, at the last checkpoint
    or the one that `at` picked; or `"base"`; or `"start"`, which is the base with the starting `adapter=`.
    If the experiment held functions, pass it as `experiment=` to run the model; its layout is then the one
    used. `ranks` or `device` say where; by default, where it trained if possible.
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
        moved._step = checkpoint_at(
            self.path, reopen.best_step(self._existing()) if step == "best" else step
        ).step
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

    @property
    def metrics(self) -> "pd.DataFrame":
        """A row per finished step: step, loss, grad_norm (before clipping), lr, tokens, seconds."""
        return tables.metrics(self._existing())

    @property
    def evals(self) -> "pd.DataFrame":
        """A row per evaluation during training: step, weights, loss and the other metrics."""
        return tables.evals(self._existing())

    @property
    def samples(self) -> "pd.DataFrame":
        """A row per answer that `Experiment(samples=)` asked for: step, prompt, answer, expected.

        A pipeline's rows have the `weights` that drew them, and a `file` inside the run folder.
        """
        return tables.samples(self._existing())

    def dashboard(self) -> None:
        """Show the run's dashboard here, from any cell or kernel. It follows a live run until that ends."""
        Dashboard(self._existing()).follow()

    def report(self, file: StrPath) -> Path:
        """Write the settings, the curves and every view as one HTML file."""
        return run_views.write_report(self._existing(), Path(file).expanduser())

    def shards(self) -> "View":
        """Which part of each parameter each rank holds."""
        return run_views.shards(self._existing())

    def gradients(self) -> "View":
        """Each rank's own gradient before the sync, and the common one after."""
        return Gradients(self._existing())

    def drift(self) -> "View":
        """How far the EMA is from the live weights."""
        return Drift(self._existing())

    def timeline(self) -> "View":
        """One step, a lane per rank, with each collective."""
        return Timeline(self._existing())

    def replay(self) -> "View":
        """One step, event by event: what each rank holds of each block."""
        return Replay(self._existing())

    def memory(self) -> "View":
        """What takes each rank's memory."""
        return Memory(self._existing())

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
            return whole_model(*self._reopen(weights), start=weights == "start")

    def export(
        self,
        folder: StrPath,
        weights: Weights = "live",
        *,
        format: str = "peft",
        merge: bool = False,
        dtype: str | torch.dtype | None = None,
        rank: int | None = None,
    ) -> Path:
        """Write an adapter that PEFT loads. With `merge`, or after full fine-tuning, write a whole model.

        A pipeline's adapter also opens with `load_lora_weights`, and its whole model is a pipeline. With
        `format="kohya"` or `"comfyui"` the adapter is one safetensors file, whose path is returned.
        `dtype` is a whole model's: by default the run's, or `"base"` for its checkpoint's, or one such as
        `"bf16"`. One that would round a small update away is refused, and the default then becomes fp32.
        `rank` keeps only that many of each update's largest singular values.
        """
        path, info = Path(folder).expanduser(), self._existing().info()
        has_adapters = "experiment" in info and info["experiment"]["lora"] is not None
        is_adapter, start = has_adapters and not merge, weights == "start"
        require_choice("format", format, ("peft", "kohya", "comfyui"))
        if format != "peft" and not is_adapter:
            raise ConfigError(f"format={format!r} is for an adapter, not a whole model. Leave it out.")
        if rank is not None:
            require_count("rank", rank)
            if not has_adapters or weights in ("start", "base"):
                raise ConfigError("rank= cuts trained adapters, and these weights have none. Leave it out.")
        if is_adapter and dtype is not None:
            raise ConfigError("dtype= is for a whole model, and an adapter stays fp32. Pass merge=True too.")
        if format != "peft":
            experiment, restored, saved = self._reopen(weights)
            return export_file(experiment, restored, saved and replace(saved, rank=rank), path, format, start)
        notes = []
        if is_adapter and (saved := self._saved(weights)):
            saved = replace(saved, rank=rank)
            base, task = reopen.base_and_task(self._folder, self._experiment and self._experiment_here())
            notes = export_adapter(*saved.as_adapter(), path, base, task, info)
        else:
            experiment, task, saved = self._reopen(weights)
            base, saved = experiment.pretrained, saved and replace(saved, rank=rank)
            if is_adapter:
                notes = export_adapter(*untrained_adapter(experiment, task, start), path, base, task, info)
            else:
                export_model(experiment, task, saved, path, dtype, start)
        process.on_first_rank(lambda: write_card(path, self._folder, saved, base, task, notes))
        return path

    def push_to_hub(self, repo: str, private: bool = True, **export_options: Any) -> str:
        """Upload what `export` writes with these options to a repository on the hub, and return its URL.

        The repository is made if it doesn't exist. An earlier export in it is replaced, and other files stay.
        No uploaded file has a local path or, but for a classifier's labels, text from the training data.
        """
        require_choice("private", private, (True, False))
        require_known("push_to_hub", export_options, list(inspect.signature(self.export).parameters)[1:])
        process.on_first_rank(lambda: require_login(repo))
        with tempfile.TemporaryDirectory(prefix="lorakit-") as folder:
            self.export(folder, **export_options)
            base = base_source(self._folder.info())["name"]
            return process.on_first_rank(lambda: upload(Path(folder), repo, private=private, base=base))

    def updates(self, weights: Weights = "live") -> "View":
        """Where the adapters changed the model, and how much of their rank they use. It loads the model."""
        from lorakit.views.updates import Updates

        return Updates(self._model_on_ranks(weights).call(_spectra))

    def ema_widths(self, widths: Sequence[float] = _WIDTHS, *, data: Any = None) -> "View":
        """Held-out loss against the width of a post-hoc EMA. Each width takes one evaluation."""
        import pandas as pd

        losses = [self.evaluate(data, PostHoc(width))["loss"] for width in widths]
        return Widths(pd.DataFrame({"sigma_rel": widths, "loss": losses}), self.evaluate(data)["loss"])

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
        return reopen.saved_weights(self._existing(), weights, self._step)

    def _reopen(self, weights: Weights) -> tuple[Experiment, Task, SavedWeights | None]:
        experiment = reopen.as_trained(self._folder.info(), self._experiment_here())
        is_untrained = weights in ("start", "base")
        reopen.check_unchanged(self._folder, experiment, "reopen base" if is_untrained else "reopen")
        saved = self._saved(weights)
        if experiment.micro_batch_size == "auto":
            experiment = experiment.replace(micro_batch_size=self._folder.info().get("micro_batch_size"))
        if saved is not None:  # "auto" may have meant another precision where it trained.
            experiment = experiment.replace(precision=saved.checkpoint.state["precision"])
        elif any(last.state.get("overflowed") for last in checkpoints(self.path)[-1:]):
            experiment = experiment.replace(precision="fp32")
        return experiment, Task.restore(self._folder.info()["task"], experiment), saved

    def _model_on_ranks(self, weights: Weights) -> ModelOnRanks:
        """If the ranks are still training, the checkpoint is chosen only once they are free."""
        if in_callback.get() and (already_on_ranks() or self._ranks_for(self._experiment_here()).is_busy):
            raise ConfigError(
                "a callback can't get a result from the ranks, which are busy with the run. To look between "
                "steps use lk.Trainer, or set eval_every= and samples=."
            )
        if self.status == "running" and (ranks := self._ranks_for(self._experiment_here())).is_busy:
            print("The ranks are busy. This waits for them, and then uses the run's latest checkpoint.")
            ranks.run(wait_for_turn)
        experiment, task, saved = self._reopen(weights)
        download_for_ranks(experiment, task)

        def call(function: Callable[..., Any], *args: Any) -> Any:
            model = (for_ranks(experiment), task.objective, saved or weights)
            with lorakit_errors_as_themselves():
                return self._ranks_for(experiment).run(call_stored, *model, function, *args)[0]

        return ModelOnRanks(experiment, task, call)

    def _held_out(self, experiment: Experiment, task: Task) -> HeldOut:
        return reopen.held_out(self._folder, experiment, task)

    def _experiment_here(self) -> Experiment:
        info = self._folder.info()
        if self._experiment is None:
            experiment = reopen.stored_experiment(self._folder)
            return experiment.replace(
                layout=reopen.layout_here(experiment.layout, info["ranks"], self._ranks, self._device_type())
            )
        if Path.cwd() == self._directory:
            return self._experiment
        return with_paths_from(self._directory, self._experiment)

    def _ranks_for(self, experiment: Experiment) -> Ranks:
        if self._ranks is not None and not self._ranks.closed:
            return self._ranks
        return warm_ranks(rank_count(experiment.layout, self._device_type()), self._device_type())

    def _device_type(self) -> str:
        return self._device or (self._folder.info()["device"] if torch.cuda.is_available() else "cpu")


def _spectra(engine: Engine, weights: WeightChoice) -> dict[str, Any]:
    with engine.using(weights) as model:
        found = spectra(model)
    if weights == "base":  # The model may hold a starting adapter that is only switched off.
        return {name: each._replace(values=[0.0] * len(each.values)) for name, each in found.items()}
    return found
