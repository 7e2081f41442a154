"""How often the host waits for its GPU, and that the count doesn't grow with the model."""

import time

import pytest
import torch
import toy
from prepared_data import engine_of
from tiny_models import tiny_model
from torch import nn
from toy_experiment import toy_experiment

import lorakit as lk
from lorakit.api.preflight import preflight
from lorakit.recording.recorder import Recorder
from lorakit.storage.digests import base_digest
from lorakit.storage.folder import RunFolder

pytestmark = pytest.mark.gpu
MOST_WAITS = 10
ROWS = [{"prompt": "a" * (1 + n % 3), "response": "b"} for n in range(8)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("deep"), num_hidden_layers=12)


def waits_of_an_unsampled_step(exp, prepared, path):
    import pretend_cuda

    path.mkdir(exist_ok=True)
    state = engine_of(exp, prepared)
    with state.active():
        log = Recorder(RunFolder(path), state.model, state.optimizer, ema=state.ema, steps=100, every=100)
        with log:
            for _ in range(3):
                with pretend_cuda.watching_syncs() as places:
                    result = state.step()
                    log(loss=result.loss, count=result.count, tokens=result.tokens)
    return dict(places)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        (lk.Layout(replicate=2), {"micro_batch_size": 1}),
        (lk.Layout(shard=2), {}),
        (lk.Layout(tensor=2), {}),
        (lk.Layout(shard=2, adapters="replicated", recompute=True), {"precision": "fp16"}),
    ],
    ids=repr,
)
def test_step_waits_a_few_times_whatever_the_depth(deep, pretend, gpu_ranks_of, tmp_path, layout, settings):
    data = lk.Data(ROWS, prompt="prompt", response="response")
    settings = {"precision": "fp32"} | settings
    exp = lk.Experiment(deep, data, layout=layout, steps=3, ema=0.9, max_grad_norm=1e-3, **settings)
    for places in gpu_ranks_of(2).run(waits_of_an_unsampled_step, exp, preflight(exp, 2), tmp_path / "run"):
        assert 0 < sum(places.values()) <= MOST_WAITS, places


def test_syncing_buffers_waits_for_none_of_them(pretend, gpu_ranks_of):
    def sync():
        import pretend_cuda

        model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(12)))
        model.register_buffer("expanded", torch.zeros(2, device="cuda").expand(3, 2))
        lk.parallelize(model, lk.Layout(replicate=2))
        model.expanded[0] = 1 + lk.rank()
        model(torch.rand(4, 2)).sum().backward()
        with pretend_cuda.watching_syncs() as places:
            lk.sync_gradients(model)
        return places.total(), dict(model.named_buffers())

    (waits, first), (more_waits, second) = gpu_ranks_of(2).run(sync)
    assert max(waits, more_waits) <= 2
    toy.assert_equal(first, second)


def test_fingerprint_waits_once_and_equals_the_cpus(pretend):
    model = toy.seeded(depth=12).requires_grad_(False)
    on_cpu = base_digest(model)
    model.cuda()
    with pretend.watching_syncs() as places:
        assert base_digest(model) == on_cpu
    assert places.total() == 1


def test_seconds_include_work_that_the_gpu_still_has_queued(monkeypatch, tmp_path):
    model = nn.Linear(2, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    clock, synchronize = [0.0], torch.cuda.synchronize

    def slow(*device):
        synchronize(*device)
        clock[0] += 5

    with lk.record(tmp_path / "run", model, optimizer) as log:
        monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
        model(torch.ones(2).cuda()).sum().backward()
        optimizer.step()
        monkeypatch.setattr(torch.cuda, "synchronize", slow)
        assert log(loss=1.0)["seconds"] == 5


class Scaled(toy.Toy):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(1.0))

    def forward(self, tokens):
        return super().forward(tokens) * self.temperature


def test_offloaded_shards_beside_a_scalar_on_the_gpu(gpu_ranks_of, tmp_path):
    exp = toy_experiment(model=Scaled, weights=None, lora=None, ema=0.9, steps=2, max_grad_norm=0.01)
    offloaded = lk.train(exp.replace(layout=lk.Layout(shard=2, cpu_offload=True)), tmp_path / "offloaded")
    resident = lk.train(exp, tmp_path / "resident")
    toy.assert_matches(offloaded.adapter("ema"), resident.adapter("ema"))
    assert len(offloaded.drift().data) == len(resident.drift().data) > 0
