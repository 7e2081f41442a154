"""Gradient penalties, auxiliary losses, stateful layers and late parameters, against one process."""

import gc
import weakref

import pytest
import torch
from torch import nn

import lorakit as lk
from lorakit.parallel.model_tensors import reshard
from lorakit.parallel.shards import full_tensor

PLAN = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise", "head": "colwise_gather_output"}
LAYOUTS = {
    "ddp": lk.Layout(replicate=2),
    "fsdp": lk.Layout(shard=2),
    "fsdp, recompute": lk.Layout(shard=2, recompute=True),
    "fsdp, replicated": lk.Layout(shard=2, adapters="replicated"),
    "tensor": lk.Layout(tensor=2, tensor_plan=PLAN),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.router = nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 2)

    def forward(self, x):
        output = x + self.down(self.up(x).tanh())
        self.balance = self.router(x).square().mean()
        return output


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.blocks(x)).tanh()


def build(layout):
    torch.manual_seed(0)
    model = Net()
    lk.inject(model, lk.LoRA(2))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.5)
    return lk.parallelize(model, layout)


def penalty(output, x):
    return torch.autograd.grad(output.square().sum(), x, create_graph=True)[0].square().mean()


def balance(model):
    return sum(block.balance for block in model.blocks)


LOSSES = {
    "penalty": lambda model, x: penalty(output := model(x), x) + output.mean(),
    "penalty alone": lambda model, x: penalty(model(x), x),
    "auxiliary": lambda model, x: model(x).mean() + balance(model),
    "auxiliary alone": lambda model, x: (model(x), balance(model))[1],
}


def gradients(layout, loss):
    """Of each of two steps, with two backwards in each."""
    model, found = build(layout), []
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for batches in torch.randn(2, 2, 8, 4, generator=torch.Generator().manual_seed(1)):
        for batch in batches:
            LOSSES[loss](
                model, batch.chunk(layout.data_size())[layout.data_rank()].requires_grad_()
            ).backward()
        lk.sync_gradients(model)
        found.append(
            {name: full_tensor(p.grad) for name, p in model.named_parameters() if p.grad is not None}
        )
        optimizer.step()
        optimizer.zero_grad()
    return found


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradient_matches_one_process(layout, loss, two_ranks):
    expected = gradients(lk.Layout(), loss)
    for found in two_ranks.run(gradients, LAYOUTS[layout], loss):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def test_loss_on_a_blocks_bare_parameter_is_explained(train):
    class Gated(nn.Linear):
        def forward(self, x):
            output = super().forward(x)
            self.balance = (x @ self.weight).square().mean()
            return output

    experiment = lk.Experiment(
        lambda: nn.Sequential(Gated(4, 4), Gated(4, 4)),
        torch.randn(8, 4),
        lora=None,
        loss=lambda model, x: model(x).mean() + model[1].balance,
        layout=lk.Layout(shard=2),
    )
    with pytest.raises(lk.ConfigError, match="reshard=False"):
        train(experiment)
    advised = train(experiment.replace(layout=lk.Layout(shard=2, reshard=False)), "advised")
    torch.testing.assert_close(advised.adapter(), train(experiment.replace(layout=lk.Layout())).adapter())


def test_recompute_leaves_stateful_layers_as_one_pass_does():
    def step(recompute):
        torch.manual_seed(0)
        normalised = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4), n_power_iterations=1)
        model = nn.Sequential(nn.Sequential(normalised, nn.BatchNorm1d(4), nn.Tanh()), nn.Linear(4, 1))
        with torch.no_grad():  # The power iteration then has a way to go.
            normalised.parametrizations.weight.original.normal_()
        lk.parallelize(model, lk.Layout(recompute=recompute))
        model(torch.randn(8, 4)).square().mean().backward()
        return model.state_dict(), [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(step(True), step(False), rtol=0, atol=0)


@pytest.mark.parametrize("seeded_alike", [True, False])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tensor"])
def test_layer_added_after_parallelize_is_synced_or_refused(layout, seeded_alike, two_ranks):
    def job():
        model = build(LAYOUTS[layout])
        torch.manual_seed(0 if seeded_alike else lk.rank())
        model.blocks.append(added := nn.Linear(4, 4))
        model(torch.full((2, 4), 1.0 + LAYOUTS[layout].data_rank())).sum().backward()
        try:
            lk.sync_gradients(model)
        except lk.ConfigError as error:
            return str(error)
        return added.weight.grad.tolist()

    first, second = two_ranks.run(job)
    assert first == second
    assert ("blocks.2.weight" in first and "before lk.parallelize" in first) != (
        layout == "ddp" and seeded_alike
    )


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tensor"])
def test_layer_unfrozen_after_a_step_gets_the_mean_gradient(layout, two_ranks):
    def job(layout):
        model, batch = build(layout), torch.linspace(-1, 1, 16).view(4, 4)
        for _ in range(2):
            model.zero_grad()
            model(batch.chunk(layout.data_size())[layout.data_rank()]).mean().backward()
            lk.sync_gradients(model)
            model.blocks[0].up.weight.requires_grad_()
        return full_tensor(model.blocks[0].up.weight.grad)

    torch.testing.assert_close(two_ranks.run(job, LAYOUTS[layout]), [job(lk.Layout())] * 2)


@pytest.mark.parametrize("ending", ["step", "forward"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dropped_model_is_freed(layout, ending, two_ranks):
    def job():
        model = build(LAYOUTS[layout])
        optimizer, ema = torch.optim.AdamW(model.parameters()), lk.EMA(model, 0.9)
        model(torch.ones(2, 4)).sum().backward()
        lk.sync_gradients(model)
        optimizer.step()
        if ending == "forward":
            model(torch.ones(2, 4))
        for block in model.blocks:
            del block.balance  # A graph that a model keeps of itself is the user's to drop.
        reshard(model)
        references = [weakref.ref(each) for each in (model, *model.parameters())]
        del model, optimizer, ema, block
        gc.collect()
        gc.collect()  # DDP's reducer lets go of the parameters in the first.
        return sum(reference() is not None for reference in references)

    assert two_ranks.run(job) == [0, 0]
