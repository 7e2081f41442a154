"""verify on a user's function: what it accepts, what it refuses, and how it shows its result."""

import pytest
import torch
import toy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import lorakit as lk

pytestmark = pytest.mark.usefixtures("two_ranks")


def fit(model, *, split=True, steps=3, scale=1.0, make_optimizer=torch.optim.Adam):
    optimizer = make_optimizer(model.parameters(), lr=1e-2)
    for tokens in torch.randint(toy.VOCAB, (steps, 4, 5), generator=torch.Generator().manual_seed(0)):
        mine = tokens.chunk(lk.world_size())[lk.rank()] if split else tokens
        (model(tokens=mine).square().mean() * scale).backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp():
    fit(DistributedDataParallel(toy.Toy(width=40, hidden=90)))  # Unseeded: DDP broadcasts rank 0's weights.


def fsdp1():
    fit(FullyShardedDataParallel(toy.seeded(), use_orig_params=True, device_id=torch.device("cpu")))


def torch_tensor_parallel():
    plan = {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}
    fit(parallelize_module(toy.seeded(), init_device_mesh("cpu", (lk.world_size(),)), plan), split=False)


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make(parameters, lr):
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr)

    fit(DistributedDataParallel(toy.seeded()), make_optimizer=make)


@pytest.mark.parametrize("fn", [ddp, fsdp1, torch_tensor_parallel, zero_redundancy])
def test_correct_plain_pytorch_passes(fn):
    parity = lk.verify(fn, device="cpu")
    assert parity, parity
    assert set(parity.data.step) == {1, 2, 3} and "layers.1.up.weight" in set(parity.data.name)


@pytest.mark.parametrize("overwrite", [False, True])
def test_loop_that_records_and_saves_passes_and_its_files_are_left_alone(tmp_path, overwrite):
    def fn():
        model = toy.build(lk.Layout(shard="auto"), toy.adapted_weights())
        optimizer, ema = torch.optim.SGD(model.parameters(), lr=1e-2), lk.EMA(model, 0.5)
        with lk.record(tmp_path / "run", model, optimizer, overwrite=overwrite) as log:
            tokens = torch.arange(20).view(4, 5).remainder(toy.VOCAB).chunk(lk.world_size())[lk.rank()]
            (loss := model(tokens=tokens).square().mean()).backward()
            lk.sync_gradients(model)
            optimizer.step()
            ema.update()
            log(loss=loss)
        ema.save(tmp_path / "ema")
        lk.save_adapter(model, tmp_path / "adapter")
        for name, full in (("sharded", False), ("whole.pt", True)):
            lk.save(tmp_path / name, {"model": model, "ranks": lk.world_size()}, full=full)
            assert lk.load(tmp_path / name, {"model": model}) == {"ranks": lk.world_size()}
        lk.load_adapter(model, tmp_path / "adapter")
        assert ema.load(tmp_path / "ema")

    def files():
        return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in tmp_path.rglob("*.*")}

    assert lk.verify(fn, device="cpu") and not files()
    lk.launch(fn, device="cpu")
    saved = files()
    assert lk.verify(fn, device="cpu")
    assert saved and files() == saved


def test_one_wrong_element_of_a_large_gradient_is_found():
    def fn():
        model = DistributedDataParallel(toy.seeded(width=40, hidden=90))

        def spoil(optimizer, *_):
            gradient = model.module.layers[1].up.weight.grad
            gradient[77, 13] += gradient.norm() * 0.01 * (lk.world_size() > 1)

        def make(parameters, lr):
            optimizer = torch.optim.SGD(parameters, lr)
            step = optimizer.step
            optimizer.step = lambda: (spoil(optimizer), step())
            return optimizer

        fit(model, steps=1, make_optimizer=make)

    found = lk.verify(fn, device="cpu").first_mismatch
    assert found.name == "layers.1.up.weight" and found.error == pytest.approx(0.01, rel=0.1)


@pytest.mark.parametrize("split", [True, False])
def test_loop_with_no_module_must_split_its_data_too(split):
    def fn():
        weight = torch.ones(3, requires_grad=True)
        optimizer, x = torch.optim.SGD([weight], lr=0.1), torch.arange(12.0).view(4, 3)
        ((x.chunk(lk.world_size())[lk.rank()] if split else x) @ weight).square().mean().backward()
        torch.distributed.all_reduce(weight.grad)
        weight.grad /= lk.world_size()
        optimizer.step()

    assert lk.verify(fn, device="cpu").ok == split


def on_two_ranks_only(scale):
    fit(lk.parallelize(toy.seeded(), lk.Layout(shard=2)), scale=scale)


def test_reference_finds_what_is_wrong_on_any_number_of_ranks():
    def reference(_):
        fit(toy.seeded())

    assert lk.verify(on_two_ranks_only, 1.0, reference=reference, device="cpu")
    found = lk.verify(on_two_ranks_only, 0.5, reference=reference, device="cpu").first_mismatch
    assert "too small by a factor of 2" in found.cause


def test_wrong_factor_stands_out_even_in_bf16():
    def fn(scale):
        model = lk.parallelize(toy.seeded(), lk.Layout(shard=lk.world_size()), precision="bf16")
        fit(model, scale=scale ** (lk.world_size() - 1))

    assert lk.verify(fn, 1.0, device="cpu")
    assert "too small by a factor of 2" in lk.verify(fn, 0.5, device="cpu").first_mismatch.cause
    assert lk.verify(fn, 0.85, device="cpu").first_mismatch.kind == "gradient"


def test_clipping_by_value_does_not_hide_a_wrong_factor():
    def fn(scale):
        model = DistributedDataParallel(nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        rows = torch.arange(1.0, 17).view(4, 4).chunk(lk.world_size())[lk.rank()]
        (model(rows).mean() * scale ** (lk.world_size() - 1)).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)  # Every entry is cut to the same value.
        optimizer.step()

    assert lk.verify(fn, 1.0, device="cpu")
    assert "too large by a factor of 2" in lk.verify(fn, 2.0, device="cpu").first_mismatch.cause


def test_reference_may_name_its_parameters_otherwise():
    class Renamed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = toy.seeded()

        def forward(self, tokens):
            return self.inner(tokens)

    assert lk.verify(on_two_ranks_only, 1.0, reference=lambda _: fit(Renamed()), device="cpu")


def test_function_that_cannot_run_alone_is_told_of_reference():
    with pytest.raises(lk.RankError, match="reference="):
        lk.verify(on_two_ranks_only, 1.0, device="cpu")


def test_other_number_of_steps_is_a_mismatch():
    def fn():
        fit(DistributedDataParallel(toy.seeded()), steps=4 // lk.world_size())

    found = lk.verify(fn, device="cpu").first_mismatch
    assert (found.step, found.kind) == (3, "steps")


def test_steps_past_the_limit_are_left_out_and_the_result_says_so(two_ranks):
    parity = lk.verify(ddp, steps=2, ranks=two_ranks)
    assert parity and parity.data.step.max() == 2 and "first 2 of 3 steps" in repr(parity)


def test_ema_that_is_never_updated_is_a_mismatch():
    def fn():
        model = DistributedDataParallel(toy.seeded())
        lk.EMA(model, 0.9)
        fit(model)

    assert "0 times in 3" in lk.verify(fn, device="cpu").first_mismatch.cause


def test_gradient_that_is_not_finite_never_passes():
    parity = lk.verify(lambda: fit(DistributedDataParallel(toy.seeded()), scale=torch.nan), device="cpu")
    assert "isn't finite" in parity.first_mismatch.cause
    assert "image/png" in parity.picture()[0]


def test_no_optimizer_step_is_an_error():
    with pytest.raises(lk.ConfigError, match="no optimizer step"):
        lk.verify(lambda: None, device="cpu")


def test_dropout_is_off_in_attention_in_cpp_and_in_recomputation():
    class Attends(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = (
                nn.Embedding(toy.VOCAB, 4),
                nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5),
            )

        def forward(self, tokens):
            x = self.lstm(self.embed(tokens))[0]
            return checkpoint(scaled_dot_product_attention, x, x, x, dropout_p=0.5, use_reentrant=False)

    parity = lk.verify(lambda: fit(DistributedDataParallel(Attends())), device="cpu")
    assert parity and "Dropout was switched off" in repr(parity), parity


def test_other_randomness_is_pointed_out():
    def fn():
        model = toy.seeded()
        model.embed.register_forward_hook(lambda module, args, x: x + torch.randn_like(x))
        fit(DistributedDataParallel(model))

    assert "draws random numbers" in repr(lk.verify(fn, device="cpu"))


def test_dropout_works_again_in_the_next_job(two_ranks):
    lk.verify(ddp, device="cpu")
    assert all(two_ranks.run(lambda: bool((nn.Dropout(0.5)(torch.ones(100)) == 0).any())))


@pytest.mark.parametrize(
    ("work", "options", "message"),
    [(3, {}, "training function"), (ddp, {"steps": 0}, "steps"), (ddp, {"reference": 1}, "reference")],
)
def test_bad_arguments_are_refused(work, options, message):
    with pytest.raises(lk.ConfigError, match=message):
        lk.verify(work, **options)


def test_text_and_figure_name_the_first_mismatch():
    parity = lk.verify(lambda: fit(toy.seeded()), device="cpu")
    written = [text.get_text() for text in parity.figure().texts]
    for shown in (repr(parity), " ".join(written)):
        assert "step 1: the gradient of embed.weight" in shown and "The ranks disagree" in shown
