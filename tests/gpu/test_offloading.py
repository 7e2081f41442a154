"""`offload_activations` frees the GPU of the blocks' inputs, and changes no result."""

import pytest
import torch
import toy
from prepared_data import engine_of
from tiny_models import tiny_model
from torch import nn

import lorakit as lk
from lorakit.api.preflight import preflight
from lorakit.kernels import sliced_mlp

pytestmark = pytest.mark.gpu
TOKENS, WIDTH, DEPTH = 256, 16, 6
INPUT_BYTES = 2 * TOKENS * WIDTH * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, *, hidden, mask):
        return (nn.functional.dropout(self.layer(hidden).tanh(), 0.5) * mask)[..., ::2]


class Stack(nn.Module):
    """It passes its blocks slices, and passes them by keyword, as diffusers' transformers do."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(DEPTH))

    def forward(self, hidden, mask):
        for block in self.blocks:
            hidden = block(hidden=hidden, mask=mask)
        return hidden.sum()


def step(layout):
    """The gradients, the host's waits, and the GPU's and the pinned bytes that forward left."""
    import pretend_cuda

    model = lk.parallelize(toy.seeded(Stack), layout)
    inputs = torch.rand(2, TOKENS, WIDTH).cuda(), torch.rand(TOKENS, 1).cuda()
    model(*inputs).backward()
    before = torch.cuda.memory_allocated(), pretend_cuda.pinned(), pretend_cuda.syncs()
    loss = model(*inputs)
    held, pinned = torch.cuda.memory_allocated() - before[0], pretend_cuda.pinned() - before[1]
    loss.backward()
    waits = pretend_cuda.syncs() - before[2]
    assert pretend_cuda.pinned() == before[1]
    lk.sync_gradients(model)
    return toy.gradients(model), waits, held, pinned


@pytest.mark.parametrize("axis", ["replicate", "shard"])
def test_inputs_wait_in_pinned_memory_and_the_host_does_not_wait(axis, pretend, gpu_ranks_of):
    options = [{}, {"recompute": True}, {"recompute": True, "offload_activations": True}]
    plain, recomputed, offloaded = (
        gpu_ranks_of(2).run(step, lk.Layout(**{axis: 2}, **each))[0] for each in options
    )
    toy.assert_equal(recomputed[0], plain[0])
    toy.assert_equal(offloaded[0], plain[0])
    assert offloaded[1] == plain[1]
    assert offloaded[2] < INPUT_BYTES < (DEPTH - 1) * INPUT_BYTES <= recomputed[2]
    # The first block's input belongs to the caller.
    assert (recomputed[3], offloaded[3]) == (0, (DEPTH - 1) * INPUT_BYTES)


def test_plan_moves_as_many_bytes_to_the_host():
    example = (torch.zeros(1, TOKENS, WIDTH), torch.zeros(TOKENS, 1))
    layouts = (lk.Layout(recompute=True, offload_activations=flag) for flag in (False, True))
    kept, offloaded = (lk.plan(Stack, None, layout, example=example, batch_size=2) for layout in layouts)
    on_host = offloaded.data.query("place == 'host'")
    assert on_host[["kind", "bytes"]].values.tolist() == [["activations", (DEPTH - 1) * INPUT_BYTES]]
    assert kept.peak - offloaded.peak == (DEPTH - 1) * INPUT_BYTES


@pytest.mark.parametrize("depth", [3, 8], ids=["stock", "lean"])
def test_plan_follows_the_peak_of_a_row_whose_mlps_run_in_slices(depth, pretend, tmp_path, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 448, "head_dim": 32, "num_hidden_layers": depth}
    model, lora = tiny_model("llama", tmp_path, **sizes), lk.LoRA(1)
    layout = lk.Layout(recompute=True, offload_activations=True)
    data = lk.Data([{"text": "a" * (TOKENS - 2)}], text="text")
    experiment = lk.Experiment(model, data, layout=layout, lora=lora, precision="fp32", steps=2)
    engine, peaks = engine_of(experiment, preflight(experiment, 1)), []
    for slices in (1, 8):
        monkeypatch.setattr(sliced_mlp, "SLICE_TOKENS", TOKENS // slices)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with engine.active():
            engine.step()
        peaks.append(torch.cuda.max_memory_allocated() - before)
        plan = lk.plan(model, lora, layout, length=TOKENS, precision="fp32").data
        planned = plan.query("place == 'gpu' and kind in ('activations', 'scratch')").bytes.sum()
        assert planned == pytest.approx(peaks[-1], rel=0.15)
    assert peaks[1] < peaks[0] / 2
