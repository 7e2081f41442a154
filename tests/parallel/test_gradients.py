import pytest
import torch
import toy
from torch import nn
from torch.distributed.tensor import Replicate
from torch.profiler import profile

import lorakit as lk
from lorakit.compat.modules import trainable_parameters

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
MESHES = [
    lk.Layout(replicate=2),
    lk.Layout(shard=2),
    lk.Layout(shard=2, adapters="replicated"),
    lk.Layout(tensor=2, tensor_plan=toy.PLAN),
    lk.Layout(replicate=2, shard=2),
    lk.Layout(shard=2, tensor=2, tensor_plan=toy.PLAN),
    lk.Layout(replicate=2, tensor=2, tensor_plan=toy.PLAN),
]


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(2, 2).requires_grad_(False)
        self.adapter = nn.Parameter(torch.tensor([1.0, 2.0]) * (1 + 9 * lk.rank()))

    def forward(self, slope):
        return self.adapter.sum() * slope


def replicated_gate():
    return lk.parallelize(Gate(), lk.Layout(shard=2, adapters="replicated"))


@pytest.mark.parametrize("device", DEVICES)
def test_replicated_adapter_is_broadcast_averaged_and_accumulated(device):
    def job():
        model = replicated_gate()
        assert model.adapter.placements == (Replicate(),)
        seen = [model.adapter.to_local().tolist()]
        for slopes in [(1, 3), (2, 4)]:
            model(slopes[lk.rank()]).backward()
            lk.sync_gradients(model)
            seen.append(model.adapter.grad.to_local().tolist())
        torch.optim.SGD([model.adapter], lr=0.1).step()
        return [*seen, model.adapter.to_local().tolist()]

    assert lk.launch(job, device=device) == [[[1, 2], [2, 2], [5, 5], [0.5, 1.5]]] * 2


@pytest.mark.parametrize("device", DEVICES)
def test_rank_that_never_used_a_replicated_adapter_counts_as_zero(device):
    def job():
        model = replicated_gate()
        if lk.rank() == 0:
            (model.adapter.to_local().sum() * 4).backward()
        lk.sync_gradients(model)
        torch.optim.SGD([model.adapter], lr=0.5).step()
        return model.adapter.grad.to_local().tolist(), model.adapter.to_local().tolist()

    assert lk.launch(job, device=device) == [([2, 2], [0, 1])] * 2


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleDict({name: toy.Block(4, 6) for name in "abc"})

    def forward(self, x, used):
        for name in used:
            x = self.experts[name](x)
        return x


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Router(), Router()])
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x, route):
        self.seen += x.sum()
        for layer, used in zip(self.layers, route, strict=True):
            x = layer(x, used)
        return x


# For each step and data rank, the experts that it uses in each block. No one ever uses c.
ROUTES = [[("a", "b"), ("b", "a")], [("", "a"), ("ab", "")], [("", ""), ("b", "b")], [("a", "a"), ("a", "a")]]


def routed_model():
    model = toy.seeded(Routed)
    lk.inject(model, lk.LoRA(rank=2))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter)
    return model


def routed_loss(model, routes, data_rank):
    return model(torch.arange(4.0) / (1 + data_rank), routes[data_rank % 2]).square().mean()


@pytest.mark.parametrize("layout", MESHES, ids=repr)
@pytest.mark.parametrize("held_back", [False, True])
def test_adapters_that_some_ranks_or_steps_skip(layout, held_back, ranks_of):
    def job():
        plan = {"experts.*.up": "colwise", "experts.*.down": "rowwise"}
        model = lk.parallelize(routed_model(), lk.Layout(**vars(layout) | {"tensor_plan": plan}))
        history = []
        for routes in ROUTES:
            with lk.no_sync(model) if held_back else torch.enable_grad():
                loss = routed_loss(model, routes, layout.data_rank())
                if loss.requires_grad:
                    loss.backward()
            lk.sync_gradients(model)
            history.append(toy.gradients(model))
            model.zero_grad()
        return history, model.seen.item()

    model, expected, data_ranks = routed_model(), [], layout.replicate * layout.shard
    for routes in ROUTES:
        loss = sum(routed_loss(model, routes, data_rank) for data_rank in range(data_ranks)) / data_ranks
        if loss.requires_grad:
            loss.backward()
        expected.append(toy.gradients(model))
        model.zero_grad()
    for history, seen in ranks_of(layout.ranks).run(job):
        toy.assert_matches(history, expected)
        assert seen == 6 * len(ROUTES)


@pytest.mark.parametrize("layout", MESHES, ids=repr)
@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed"])
def test_clipping_sees_the_whole_gradient_once(layout, precision, ranks_of):
    def job():
        model = toy.build(layout, toy.adapted_weights(), precision=precision)
        model(torch.tensor([[layout.data_rank(), 5]])).float().square().mean().backward()
        lk.sync_gradients(model)
        before = toy.gradients(model)
        norm = lk.clip_gradients(model, max_norm=0.01)
        by_norm = toy.gradients(model)
        lk.clip_gradients(model, max_value=1e-4)
        return before, norm, by_norm, toy.gradients(model)

    for before, norm, by_norm, by_value in ranks_of(layout.ranks).run(job):
        toy.assert_matches(
            norm, torch.cat([gradient.flatten() for gradient in before.values()]).norm().item()
        )
        toy.assert_matches(by_norm, {name: gradient * 0.01 / norm for name, gradient in before.items()})
        toy.assert_equal(by_value, {name: gradient.clamp(-1e-4, 1e-4) for name, gradient in by_norm.items()})
        assert norm > 0.01 and any((gradient.abs() > 1e-4).any() for gradient in by_norm.values())


@pytest.mark.parametrize("layout", MESHES[:3], ids=repr)
def test_no_sync_sends_no_gradients(layout, two_ranks):
    def job():
        model = toy.build(layout, toy.adapted_weights())
        reductions = []
        for context in (lk.no_sync(model), torch.enable_grad()):
            with profile() as profiled, context:
                model(torch.tensor([[1, 5]])).sum().backward()
                if len(reductions):
                    lk.sync_gradients(model)
            reductions.append(
                sum(e.name.startswith("c10d::") and "reduce" in e.name for e in profiled.events())
            )
        return reductions

    held_back, synced = two_ranks.run(job)[0]
    assert held_back == 0 < synced


@pytest.mark.parametrize("layout", [MESHES[0], MESHES[1], MESHES[5]], ids=repr)
@pytest.mark.parametrize(
    ("precision", "stored", "computed"),
    [
        ("bf16", torch.bfloat16, torch.bfloat16),
        ("fp16", torch.float16, torch.float16),
        ("bf16-mixed", torch.float32, torch.bfloat16),
    ],
)
def test_narrow_precisions_follow_fp32(layout, precision, stored, computed, ranks_of):
    def job(layout, precision):
        model = toy.seeded()
        lk.inject(model, lk.LoRA(targets=["up", "down"], also_train=["head", "norm"]))
        model.register_buffer("table", torch.ones(2))
        lk.parallelize(model, layout, precision=precision)
        output = model(torch.tensor([[1, 5]]))
        output.float().square().mean().backward()
        lk.sync_gradients(model)
        dtypes = {(p.requires_grad, p.dtype) for p in model.parameters()}
        return (
            dtypes,
            model.table.dtype,
            output.dtype,
            torch.cat([g.flatten() for g in toy.gradients(model).values()]),
        )

    *dtypes, gradient = ranks_of(layout.ranks).run(job, layout, precision)[0]
    assert dtypes == [{(True, torch.float32), (False, stored)}, torch.float32, computed]
    exact = job(lk.Layout(), "fp32")[-1]
    assert 0 < (gradient - exact).norm() < 4 * torch.finfo(computed).eps * exact.norm()


def test_overflow_in_one_shard_skips_the_step_on_all_ranks(two_ranks):
    def job():
        model = toy.build(lk.Layout(shard=2), toy.adapted_weights(), precision="fp16")
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        scaler, history = lk.GradScaler(init_scale=64, growth_interval=2), []
        for step in range(3):
            before = toy.trainables(model)["layers.0.up.lora_A"]
            scaler.scale(model(torch.tensor([[1, 5]])).float().square().mean()).backward()
            lk.sync_gradients(model)
            gradient = toy.gradients(model)["layers.0.up.lora_A"] / scaler.get_scale()
            if step == 0 and lk.rank() == 1:
                model.layers[1].up.lora_B.grad.to_local()[0, 0] = torch.inf
            stepped = scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            toy.assert_matches(toy.trainables(model)["layers.0.up.lora_A"], before - 0.1 * gradient * stepped)
            history.append((stepped, scaler.get_scale()))
        return history

    assert two_ranks.run(job) == [[(False, 32), (True, 32), (True, 64)]] * 2


@pytest.mark.parametrize("layout", MESHES[:2], ids=["ddp", "fsdp"])
def test_sync_after_a_plain_backward_is_one_exchange(layout, two_ranks):
    def job():
        model = lk.parallelize(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), layout)
        model(torch.ones(1, 2)).sum().backward()
        with profile() as seen:
            lk.sync_gradients(model, count=torch.tensor(3 + 2 * lk.rank()))
        bias = model[1].bias.grad
        exchanges = [event.name for event in seen.events() if event.name.startswith("gloo:")]
        return exchanges, (bias.full_tensor() if layout.shard > 1 else bias).tolist()

    assert two_ranks.run(job) == [(["gloo:all_reduce"], [2 / (3 + 5)] * 2)] * 2


def test_count_from_only_some_ranks_is_refused_on_all(two_ranks):
    def job():
        model = lk.parallelize(nn.Linear(2, 2), lk.Layout(replicate=2))
        model(torch.ones(1, 2)).sum().backward()
        with pytest.raises(lk.ConfigError) as refusal:
            lk.sync_gradients(model, count=1 if lk.rank() else None)
        return "count=0" in str(refusal.value)

    assert two_ranks.run(job) == [True, True]


def test_trainable_parameters_come_as_torch_lists_them():
    shared, tied = nn.Linear(2, 2, bias=False), nn.Linear(2, 2)
    model = nn.Sequential(nn.Sequential(nn.LayerNorm(2), shared), nn.Linear(2, 2), shared, tied)
    tied.weight = shared.weight
    model.register_module("absent", None)
    model[1].weight.requires_grad_(False)
    expected = [id(parameter) for parameter in model.parameters() if parameter.requires_grad]
    assert list(map(id, trainable_parameters(model))) == expected


def test_count_divides_a_gradient_whose_parameter_was_frozen_after_backward():
    model = nn.Linear(2, 1)
    model(torch.ones(4, 2)).sum().backward()
    model.bias.requires_grad_(False)  # An optimizer would still apply its gradient.
    lk.sync_gradients(model, count=4)
    assert model.bias.grad.tolist() == [1.0]
