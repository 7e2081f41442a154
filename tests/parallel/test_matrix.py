"""Every layout, in a user's own loop, against an oracle in plain PyTorch."""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import toy
from tiers import large_only_in_full, only_in_full

import lorakit as lk

LAYOUTS = [
    lk.Layout(replicate=2),
    lk.Layout(shard=2),
    lk.Layout(tensor=2),
    lk.Layout(shard=2, adapters="replicated"),
    lk.Layout(shard=2, reshard=False, prefetch=1, cpu_offload=True),
    lk.Layout(replicate=3),
    lk.Layout(shard=3),
    lk.Layout(tensor=3),
    lk.Layout(shard=4),
    lk.Layout(tensor=4),
    lk.Layout(replicate=2, shard=2),
    lk.Layout(replicate=2, shard=2, adapters="replicated"),
    lk.Layout(shard=2, tensor=2),
    lk.Layout(shard=2, tensor=2, adapters="replicated"),
    lk.Layout(replicate=2, tensor=2),
]
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5, foreach=True)
# A large eps keeps Adam from turning rounding in a tiny gradient into a whole step.
ADAMW = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=True)


def own_loop(layout, weights, rows, batch_size, make_optimizer, max_norm, accumulate, options):
    model = toy.build(layout, weights, **options)
    optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])
    history = []
    for tokens, labels in lk.loader(rows, layout, batch_size=batch_size):
        parts = zip(tokens.tensor_split(1 + accumulate), labels.tensor_split(1 + accumulate), strict=True)
        count = 0
        for index, part in enumerate(parts):
            with lk.no_sync(model) if index < accumulate else nullcontext():
                total, counted = toy.summed_loss(model, [tensor.to(lk.device()) for tensor in part])
                total.backward()
            count += counted
        lk.sync_gradients(model, count=count)
        norm = lk.clip_gradients(model, max_norm=max_norm)
        optimizer.step()
        optimizer.zero_grad()
        history.append({"norm": norm, "weights": toy.trainables(model)})
    return history


def check(
    ranks, layout, *, rank=2, lora=True, batch_size=8, optimizer=SGD, max_norm=None, accumulate=0, **sizes
):
    weights = toy.adapted_weights(rank, **sizes) if lora else toy.seeded(**sizes).state_dict()
    # The last batch doesn't divide, and in the second the first data rank has no label at all.
    rows = toy.examples(2 * batch_size + 5, unlabelled=range(batch_size, batch_size + -(-batch_size // 2)))
    steps = -(-len(rows) // batch_size)
    expected = toy.oracle(
        weights,
        rows,
        batch_size=batch_size,
        steps=steps,
        make_optimizer=optimizer,
        max_norm=max_norm,
        **sizes,
    )
    layout = replace(layout, tensor_plan=layout.tensor_plan or toy.PLAN)
    options = {"rank": rank, "lora": lora, **sizes}
    for history in ranks.run(
        own_loop, layout, weights, rows, batch_size, optimizer, max_norm, accumulate, options
    ):
        toy.assert_matches(history, [{"norm": s["norm"], "weights": s["weights"]} for s in expected])


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
@pytest.mark.parametrize(
    ("accumulate", "recompute"),
    [
        pytest.param(0, False, id="whole-kept"),
        pytest.param(1, True, id="accumulated-recomputed"),
        pytest.param(0, True, id="whole-recomputed", marks=pytest.mark.full),
        pytest.param(1, False, id="accumulated-kept", marks=pytest.mark.full),
    ],
)
def test_adapters_match_one_process(ranks_of, layout, accumulate, recompute):
    layout = replace(layout, recompute=recompute)
    for optimizer, max_norm in [(SGD, None), (ADAMW, 0.05)]:
        options = {"optimizer": optimizer, "max_norm": max_norm, "accumulate": accumulate}
        check(ranks_of(layout.ranks), layout, width=7, hidden=10, **options)


@pytest.mark.parametrize(
    "layout", large_only_in_full([each for each in LAYOUTS if each.adapters == "sharded"]), ids=repr
)
def test_full_fine_tuning_matches_one_process(ranks_of, layout):
    plan = toy.PLAN | {"embed": "embedding_rowwise", "head": "colwise_gather_output"}
    layout = replace(layout, tensor_plan=plan)
    check(ranks_of(layout.ranks), layout, lora=False, optimizer=ADAMW, max_norm=0.05, accumulate=1)


@pytest.mark.parametrize("seed", [*range(3), *only_in_full(*range(3, 12))])
def test_drawn_shapes_and_layouts_match_one_process(ranks_of, seed):
    draw = random.Random(seed)
    layout = replace(draw.choice(LAYOUTS), recompute=draw.random() < 0.5, reshard=draw.random() < 0.5)
    check(
        ranks_of(layout.ranks),
        layout,
        rank=draw.randint(1, 5),
        width=draw.randint(5, 13),
        hidden=draw.randint(4, 17),
        depth=draw.randint(1, 3),
        batch_size=draw.randint(6, 11),
        optimizer=draw.choice([SGD, ADAMW]),
        max_norm=draw.choice([None, 0.05]),
        accumulate=draw.randint(0, 2),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", large_only_in_full(LAYOUTS), ids=repr)
def test_gpus_match_one_process(gpu_ranks_of, layout):
    ranks = gpu_ranks_of(layout.ranks)
    assert ranks.run(lambda: lk.device().index) == list(range(layout.ranks))
    check(ranks, layout, accumulate=1, max_norm=0.05)
