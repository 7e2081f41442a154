"""`lk.gather`, against one process that has all the rows and never calls it."""

import pytest
import torch
import toy
from tiers import large_only_in_full
from torch import nn
from torch.nn import functional
from toy_experiment import toy_experiment

import lorakit as lk

TRIPLES = list(torch.randint(toy.VOCAB, (11, 3, 4), generator=torch.Generator().manual_seed(2)))
LAYOUTS = [
    lk.Layout(replicate=2),
    lk.Layout(shard=2, recompute=True),
    lk.Layout(tensor=2, tensor_plan=toy.PLAN),
    lk.Layout(shard=2, tensor=2, tensor_plan=toy.PLAN),
    lk.Layout(replicate=2, shard=2),
]


def scores(model, batch, gather):
    """Each query against every answer of the batch, and then against every wrong answer."""
    queries, right, wrong = (gather(model(batch[:, side]).mean(1)) for side in range(3))
    return queries @ torch.cat([right, wrong]).T


def contrastive(gather):
    def loss(model, batch):
        table = scores(model, batch, gather)
        return functional.cross_entropy(table, torch.arange(len(table), device=table.device))

    def margin(model, batch):
        table = scores(model, batch, gather)
        return (table.diagonal() - table.mean(1)).mean()

    # Batches have 5, 5 and 1 examples, so the ranks' shares are uneven, and then some have only a dummy.
    data = lk.Data(TRIPLES, eval=TRIPLES[:6])
    return toy_experiment(data=data, loss=loss, metrics={"margin": margin}, batch_size=5, steps=4)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    experiment = contrastive(lambda rows: rows).replace(layout=lk.Layout())
    return lk.train(experiment, tmp_path_factory.mktemp("alone") / "run", device="cpu")


@pytest.mark.parametrize("layout", [lk.Layout(), *large_only_in_full(LAYOUTS)], ids=str)
def test_in_batch_negatives_are_the_same_in_every_layout(layout, alone, train):
    run = train(contrastive(lk.gather).replace(layout=layout))
    assert list(run.metrics.loss) == pytest.approx(list(alone.metrics.loss), rel=1e-5)
    assert list(run.metrics.grad_norm) == pytest.approx(list(alone.metrics.grad_norm), rel=1e-5)
    for name in ("loss", "margin"):
        assert run.evals[name].iloc[-1] == pytest.approx(alone.evals[name].iloc[-1], rel=1e-5)
    torch.testing.assert_close(run.adapter(), alone.adapter(), rtol=1e-6, atol=1e-6)


def test_micro_batches_are_refused_before_a_step(train, tmp_path):
    with pytest.raises(lk.LorakitError, match="Leave micro_batch_size out"):
        train(contrastive(lk.gather).replace(micro_batch_size=2))
    assert not (tmp_path / "run").exists()


def test_metric_that_gathers_sees_whole_batches_while_the_loss_takes_micro_batches(train):
    def squares(model, batch):
        return model(batch[:, 0]).square().mean()

    def rows_seen(model, batch):
        return len(lk.gather(batch))

    experiment = contrastive(lk.gather).replace(
        loss=squares, metrics={"seen": rows_seen}, micro_batch_size=1, steps=1
    )
    assert train(experiment).evals.seen.iloc[-1] == pytest.approx((5 * 5 + 1 * 1) / 6)


def test_verify_passes_the_loss_that_gathers_and_fails_the_one_that_does_not():
    assert lk.verify(contrastive(lk.gather), device="cpu")
    assert not lk.verify(contrastive(lambda rows: rows), device="cpu")


def weighted_sum(counts):
    """Rank r weighs row i by (r + 1) * (i + 1). A rank with no rows passes a bare empty tensor."""
    count, rank = counts[lk.rank()], lk.rank()
    rows = torch.full((count, 2), rank + 1.0, requires_grad=True) if count else torch.empty(0)
    gathered = lk.gather(rows, layout=lk.Layout(replicate=2))
    weights = (rank + 1) * torch.arange(1, len(gathered) + 1)
    (gathered * weights[:, None]).sum().backward()
    return gathered[:, 0].tolist(), rows.grad[:, 0].tolist() if count else []


@pytest.mark.parametrize(
    ("counts", "rows", "gradients"),
    [((1, 2), [1, 2, 2], [[3], [6, 9]]), ((0, 2), [2, 2], [[], [3, 6]]), ((2, 0), [1, 1], [[3, 6], []])],
)
def test_rows_come_in_rank_order_and_get_every_ranks_gradient(counts, rows, gradients, two_ranks):
    assert two_ranks.run(weighted_sum, counts) == [(rows, gradient) for gradient in gradients]


def own_loop_gradients(layout, gather):
    model = toy.build(layout, toy.adapted_weights())
    batch = next(iter(lk.loader(TRIPLES, layout, batch_size=5)))
    table = scores(model, batch, gather)
    functional.cross_entropy(table, torch.arange(5)).backward()
    lk.sync_gradients(model)
    return toy.gradients(model)


@pytest.mark.parametrize("layout", large_only_in_full(LAYOUTS), ids=str)
def test_own_loop_follows_the_layout_of_its_model(layout, ranks_of):
    expected = own_loop_gradients(lk.Layout(), lambda rows: rows)
    for found in ranks_of(layout.ranks).run(own_loop_gradients, layout, lk.gather):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)


def mistakes():
    messages = []
    for rows, layout in [
        (torch.ones(1, 2 + lk.rank()), lk.Layout(shard=2)),
        (torch.full((1, 2), 1 + lk.rank()), lk.Layout(tensor=2)),
        (torch.ones(()), None),
    ]:
        with pytest.raises(lk.ConfigError) as caught:
            lk.gather(rows, layout=layout)
        messages.append(str(caught.value))
    return messages


def test_mistakes_are_errors_on_every_rank(two_ranks):
    for widths, group, scalar in two_ranks.run(mistakes):
        assert "shape (2,) on rank 0" in widths and "shape (3,) on rank 1" in widths
        assert "one tensor group" in group and "no dimensions" in scalar


class Gathering(nn.Linear):
    def forward(self, inputs):
        return lk.gather(super().forward(inputs))


def planned_memory(kind):
    layout = lk.Layout(shard=2)
    return lk.plan(lambda: nn.Sequential(kind(8, 8)), None, layout, example=torch.ones(1, 8)).data


def test_plan_traces_a_model_that_gathers(two_ranks):
    assert two_ranks.run(planned_memory, Gathering)[0].equals(planned_memory(nn.Linear))


@pytest.mark.gpu
def test_in_batch_negatives_on_gpus(alone, gpu_ranks_of, tmp_path):
    run = lk.train(contrastive(lk.gather), tmp_path / "run", ranks=gpu_ranks_of(2))
    assert list(run.metrics.loss) == pytest.approx(list(alone.metrics.loss), rel=1e-5)
    assert run.evals.margin.iloc[-1] == pytest.approx(alone.evals.margin.iloc[-1], rel=1e-4)
