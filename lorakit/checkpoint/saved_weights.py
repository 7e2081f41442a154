"""A run's trained model, brought back on the ranks to evaluate, generate or predict."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lorakit.checkpoint.run_checkpoint import Checkpoint
from lorakit.checkpoint.snapshots import rebuilt_average
from lorakit.ema.posthoc import PostHoc
from lorakit.errors import ConfigError
from lorakit.tasks.task import Examples, Task
from lorakit.train.evaluation import evaluate, inference
from lorakit.train.experiment import Experiment
from lorakit.train.save_restore import require_same_model, set_weights
from lorakit.train.warm_model import warm_model

Weights = str | PostHoc


def trained_tensors(run: Path, checkpoint: Checkpoint, weights: Weights) -> dict[str, Tensor]:
    if isinstance(weights, PostHoc):
        return checkpoint.weights() | rebuilt_average(run, checkpoint, weights.sigma_rel)
    if weights == "ema" and checkpoint.state["ema_steps"] is None:
        raise ConfigError("this run kept no EMA. Train with ema=0.99, or use weights='live'.")
    return checkpoint.weights(weights)


@dataclass
class Trained:
    experiment: Experiment
    task: Task
    run: Path
    #: None stands for the base model.
    checkpoint: Checkpoint | None
    weights: Weights

    def evaluate(self, examples: Examples) -> dict[str, float]:
        with self._model() as model:
            return evaluate(model, self.task, examples, self.experiment)

    def generate(self, prompts: Sequence[Any], seed: int, options: dict[str, Any]) -> list[str]:
        with self._model() as model, inference(model, seed):
            return self.task.generate(model, prompts, **options)

    def predict(self, texts: Sequence[Any]) -> list[Any]:
        with self._model() as model, inference(model, 0):
            return self.task.predict(model, texts)

    def load_into(self, model: nn.Module, fingerprint: str) -> None:
        if self.checkpoint is not None:
            require_same_model(model, self.checkpoint, fingerprint)
            tensors = trained_tensors(self.run, self.checkpoint, self.weights)
            set_weights(model, self.checkpoint.tensors("buffers") | tensors)

    @contextmanager
    def _model(self) -> Iterator[nn.Module]:
        wanted = (self.checkpoint.seal(), self.weights) if self.checkpoint else ("base", self.experiment.seed)
        untrained = self.checkpoint is None
        with warm_model(
            self.experiment, self.task, holding=wanted, fresh=untrained, untrained=untrained
        ) as warm:
            if warm.holds != wanted:
                self.load_into(warm.model, warm.fingerprint)
                warm.holds = wanted
            yield warm.model
