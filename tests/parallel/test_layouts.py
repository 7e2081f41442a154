"""What each layout makes of a model, and the layouts that are refused."""

import pytest
import torch
import toy
import transformers
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.profiler import profile

import lorakit as lk

TOKENS = torch.tensor([[1, 5, 2, 9]])


def test_fsdp2_wraps_blocks_and_shards_both_factors(two_ranks):
    def job():
        with lk.empty_model():
            model = toy.Toy()
        lk.inject(model, lk.LoRA(rank=2, targets=["up"]))
        names = list(model.state_dict())
        assert lk.parallelize(model, lk.Layout(shard=2)) is model
        lk.load_weights(model, toy.seeded().state_dict())
        assert list(model.state_dict()) == names
        assert all(isinstance(block, FSDPModule) for block in model.layers)
        layer = model.layers[0].up
        assert layer.lora_A.placements == layer.lora_B.placements == (Shard(0),)
        assert layer.lora_A.to_local().shape == (1, 8)
        return toy.trainables(model)

    unsharded = toy.seeded()
    lk.inject(unsharded, lk.LoRA(rank=2, targets=["up"]))
    for factors in two_ranks.run(job):
        toy.assert_equal(factors, toy.trainables(unsharded))


@pytest.mark.parametrize(
    ("layout", "sizes", "data_ranks"),
    [
        (lk.Layout(tensor=4), (1, 1, 4), [0, 0, 0, 0]),
        (lk.Layout(shard=4), (1, 4, 1), [0, 1, 2, 3]),
        (lk.Layout(shard=2, tensor=2), (1, 2, 2), [0, 0, 1, 1]),
        (lk.Layout(shard="auto", tensor="auto"), (1, 1, 4), [0, 0, 0, 0]),
        (lk.Layout(replicate="auto", shard=2), (2, 2, 1), [0, 1, 2, 3]),
    ],
    ids=repr,
)
def test_mesh_has_named_sizes_and_tensor_groups_share_batches(layout, sizes, data_ranks, ranks_of):
    def job():
        mesh = layout.mesh()
        batches = [batch.tolist() for batch in lk.loader(range(17), layout, batch_size=8, shuffle=True)]
        return dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)), layout.data_rank(), batches

    results = ranks_of(4).run(job)
    assert all(
        named == dict(zip(("replicate", "shard", "tensor"), sizes, strict=True)) for named, *_ in results
    )
    assert [data_rank for _, data_rank, _ in results] == data_ranks
    shares = {data_rank: batches for _, data_rank, batches in results}
    assert all(batches == shares[data_rank] for _, data_rank, batches in results)
    assert len({len(batches) for batches in shares.values()}) == 1
    assert sorted(i for batches in shares.values() for batch in batches for i in batch) == list(range(17))


def test_loader_reshuffles_each_epoch_and_repeats_by_seed():
    def epochs():
        batches = lk.loader(range(12), lk.Layout(), batch_size=12, shuffle=True, seed=1)
        return [next(iter(batches)).tolist() for _ in range(2)]

    first, second = epochs()
    assert first != second and epochs() == [first, second]


@pytest.mark.parametrize("shard", [1, 2])
@pytest.mark.parametrize("lora", [True, False])
def test_tensor_parallel_state_is_all_dtensors(shard, lora, ranks_of):
    def job():
        model = toy.build(
            lk.Layout(shard=shard, tensor=2, tensor_plan=toy.PLAN), toy.seeded().state_dict(), lora=lora
        )
        trained = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trained, foreach=True)
        model(TOKENS).square().mean().backward()
        lk.sync_gradients(model)
        optimizer.step()
        tensors = [
            *model.parameters(),
            *(p.grad for p in trained),
            *(optimizer.state[p]["exp_avg"] for p in trained),
        ]
        assert all(isinstance(tensor, DTensor) and tensor.device.type == "cpu" for tensor in tensors)
        placed = {name: p.placements[-1] for name, p in model.layers[0].named_parameters()}
        return {tensor.device_mesh.mesh_dim_names for tensor in tensors}, placed

    meshes, placed = ranks_of(2 * shard).run(job)[-1]
    assert meshes == {("shard", "tensor") if shard > 1 else ("tensor",)}
    expected = {"up.weight": Shard(0), "down.weight": Shard(1), "norm.weight": Replicate()}
    if lora:
        expected |= {
            "up.lora_A": Replicate(),
            "up.lora_B": Shard(0),
            "down.lora_A": Shard(1),
            "down.lora_B": Replicate(),
        }
    assert expected.items() <= placed.items()


def fsdp_events(layout):
    model = toy.build(layout, toy.adapted_weights(depth=3), depth=3)
    with profile() as profiled:
        model(TOKENS).sum().backward()
    return [event.name for event in sorted(profiled.events(), key=lambda event: event.time_range.start)]


def test_sharding_options_reach_fsdp2(two_ranks, ranks_of):
    def gathers(names):
        return sum(name.startswith("FSDP::all_gather") and "copy" not in name for name in names)

    default, kept, ahead = (
        two_ranks.run(fsdp_events, lk.Layout(shard=2, **options))[0]
        for options in ({}, {"reshard": False}, {"prefetch": 2})
    )
    assert (gathers(default), gathers(kept)) == (4 + 3, 4)
    assert gathers(default[: default.index("aten::tanh")]) == 2
    assert gathers(ahead[: ahead.index("aten::tanh")]) == 4

    def options(layout):
        model = toy.build(layout, toy.adapted_weights())
        policy = model.layers[0].up._get_fsdp_state()._fsdp_param_group.offload_policy
        return (
            type(policy).__name__,
            model.layers[0].up.lora_A.placements,
            isinstance(model.layers[0], FSDPModule),
        )

    layout = lk.Layout(replicate=2, shard=2, cpu_offload=True, blocks=["layers.*.up"])
    assert ranks_of(4).run(options, layout)[0] == ("CPUOffloadPolicy", (Replicate(), Shard(0)), False)


def test_recompute_runs_each_block_twice():
    model = toy.build(lk.Layout(recompute=True), toy.adapted_weights())
    calls = []
    model.layers[0].up.register_forward_hook(lambda *_: calls.append(1))
    model(TOKENS).sum().backward()
    assert len(calls) == 2
    assert model.layers[0].up.lora_A.grad.any()


@pytest.mark.parametrize(
    "layout", [lk.Layout(replicate=2), lk.Layout(shard=2), lk.Layout(tensor=2, recompute=True)], ids=repr
)
def test_qwen3_trains_and_generates_as_in_one_process(layout, two_ranks):
    def job(layout):
        sizes = {
            "vocab_size": 13,
            "hidden_size": 16,
            "intermediate_size": 20,
            "head_dim": 4,
            "num_hidden_layers": 2,
        }
        config = transformers.Qwen3Config(
            **sizes, num_attention_heads=4, num_key_value_heads=2, tie_word_embeddings=True
        )
        torch.manual_seed(lk.rank())  # Rank 0's weights must win.
        model = transformers.Qwen3ForCausalLM(config)
        if layout is not None:
            lk.parallelize(model, layout)
        model(TOKENS, labels=TOKENS).loss.backward()
        lk.sync_gradients(model)
        return toy.gradients(model), model.generate(TOKENS, max_new_tokens=3, do_sample=False)

    for result in two_ranks.run(job, layout):
        toy.assert_matches(result, job(None))


def llama_with_heads():
    config = transformers.LlamaConfig(
        hidden_size=18, num_attention_heads=9, num_key_value_heads=3, num_hidden_layers=1
    )
    with lk.empty_model():
        return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize(
    ("build", "layout", "message"),
    [
        (toy.Toy, lk.Layout(shard=3), r"takes 3 ranks, but there are 2.*Layout\(shard=2\)"),
        (toy.Toy, lk.Layout(tensor=2), "no tensor plan of its own"),
        (toy.Toy, lk.Layout(tensor=2, tensor_plan={"head": "sideways"}), "unknown tensor style 'sideways'"),
        (toy.Toy, lk.Layout(tensor=2, tensor_plan={"haed": "colwise"}), "Nearest: head"),
        (toy.Toy, lk.Layout(shard=2, blocks=["Blok"]), "Nearest: Block"),
        (llama_with_heads, lk.Layout(tensor=2), r"heads \(9 and 3\).*sizes that work: 1, 3"),
    ],
)
def test_layout_that_cannot_work_is_refused(build, layout, message, two_ranks):
    with pytest.raises(lk.RankError, match=message) as raised:
        two_ranks.run(lambda: lk.parallelize(build(), layout))
    assert isinstance(raised.value.cause, lk.ConfigError)


def test_calls_in_the_wrong_order_name_the_fix(two_ranks):
    def job():
        model = toy.Toy()
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(lk.ConfigError, match=r"Call lk\.parallelize"):
            lk.sync_gradients(model)
        lk.parallelize(model, lk.Layout(shard=2))
        with pytest.raises(lk.ConfigError, match=r"lk\.inject before lk\.parallelize"):
            lk.inject(model, lk.LoRA())
        with pytest.raises(lk.ConfigError, match=r"stale parameters.*Make the optimizer after"):
            optimizer.step()
        with lk.empty_model():
            model = toy.Toy()
        for _ in range(2):
            with pytest.raises(lk.ConfigError, match=r"still on meta.*lk\.load_weights"):
                model(TOKENS)
            model = model if isinstance(model, FSDPModule) else lk.parallelize(model, lk.Layout(shard=2))
        model = toy.Toy()
        optimizer = torch.optim.SGD(model.parameters())
        lk.inject(model, lk.LoRA())
        with pytest.raises(lk.ConfigError, match="Make the optimizer after"):
            optimizer.step()
        return True

    assert two_ranks.run(job) == [True, True]


@pytest.mark.parametrize("seed_by_rank", [False, True])
def test_dropout_differs_between_data_ranks_and_agrees_in_a_tensor_group(seed_by_rank, ranks_of):
    def job():
        layers = nn.Linear(16, 7), nn.Dropout(0.5), nn.Linear(7, 64), nn.Dropout(0.5)
        plan = {"0": "colwise", "2": "rowwise"}
        model = lk.parallelize(nn.Sequential(*layers), lk.Layout(shard=2, tensor=2, tensor_plan=plan))
        torch.manual_seed(lk.rank() * seed_by_rank)
        return (model(torch.ones(3, 16)) == 0).tolist()

    first, its_peer, second, second_peer = ranks_of(4).run(job)
    assert first == its_peer != second == second_peer


@pytest.mark.parametrize("layout", [lk.Layout(replicate=2), lk.Layout(shard=2)], ids=repr)
def test_output_may_be_changed_in_place(layout, two_ranks):
    def job(layout):
        model = toy.seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)))
        lk.parallelize(model, layout)
        model(torch.ones(2, 3, 4)).mul_(2).sum().backward()
        lk.sync_gradients(model)
        return toy.gradients(model)

    toy.assert_matches(two_ranks.run(job, layout)[1], job(lk.Layout()))
