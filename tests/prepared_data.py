"""A task and its examples with no ranks, and an engine in this process, for tests of single parts."""

import json
from unittest import mock

import lorakit as lk
from lorakit import kernels
from lorakit.data import prepare as preparing
from lorakit.engine.engine import Engine
from lorakit.storage.digests import data_digest
from lorakit.tasks.table import Task


def experiment_of(model, data=(), **settings):
    """`model=None` stands for a function."""
    return lk.Experiment(model or object, data, **settings)


def prepare(data, *, model, **settings):
    return preparing.prepare(experiment_of(model, data, **settings), lk.Data.of(data))


def eval_examples(task, data):
    return preparing.prepare_held_out(experiment_of(None), task, lk.Data.of(data, task.roles))[0].examples


def restored(task, model):
    return Task.restore(json.loads(json.dumps(task.describe())), experiment_of(model))


def digest(examples):
    return data_digest(examples, seed=0).digest


def engine_of(experiment, prepared):
    return Engine.to_train(experiment, prepared.task.objective, prepared.train, lambda: None)


def with_fast_paths(task, model):
    """Also those that a model as small as this would go without."""
    if task.objective.spec.fast_paths:
        with mock.patch.object(kernels, "_SMALLEST_MODEL", 0):
            task.objective.spec.fast_paths(model)
