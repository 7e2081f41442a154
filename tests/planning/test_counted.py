"""For the trainer's step, predicted bytes equal those of real tensors and in torch's flight recorder."""

import math
import pickle
from collections import Counter

import pytest
import torch
import torch.distributed as dist
import toy
from prepared_data import engine_of
from torch.nn import functional

import lorakit as lk
from lorakit.api.preflight import preflight

LORA = lk.LoRA(rank=2, targets=["up", "down"])
LAST_BLOCK = lk.LoRA(rank=2, targets=["layers.3.up"])
WHOLE_PLAN = toy.PLAN | {"embed": "embedding_rowwise", "head": "colwise_gather_output"}
LENGTH = 6
ELEMENT_BYTES = {"Float": 4, "BFloat16": 2, "Half": 2}


def build():
    return toy.Toy(width=7, hidden=12, depth=4)  # 7, and the 11 tokens, divide by nothing.


def uneven_split():
    return toy.Toy(width=7, hidden=9)


def llama():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=toy.VOCAB, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def loss(model, batch):
    output = model(batch[0])
    logits = getattr(output, "logits", output).float().flatten(0, 1)
    return functional.cross_entropy(logits, batch[1].flatten(), reduction="sum"), len(logits)


def recorded():
    return pickle.loads(torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False))["entries"]


def held(tensors):
    return sum((t.to_local() if hasattr(t, "to_local") else t).nbytes for t in tensors)


def count_a_step(exp, prepared):
    trainer = engine_of(exp, prepared)
    with trainer.active():
        return count_third_step(exp, trainer)


def count_third_step(exp, trainer):
    trainer.step()  # DDP rearranges its buckets once.
    trainer.step()
    parameters, state = list(trainer.model.parameters()), {}
    trainer.optimizer.register_step_pre_hook(
        lambda *_: state.update(gradients=held(p.grad for p in parameters if p.grad is not None))
    )
    start = max((entry["record_id"] for entry in recorded()), default=-1)
    trainer.step()
    entries = [entry for entry in recorded() if entry["record_id"] > start]

    adapters = held(p for p in parameters if p.requires_grad and exp.lora)
    moments = [t for kept in trainer.optimizer.state.values() for key, t in kept.items() if key != "step"]
    state |= {"base": held(parameters) - adapters, "adapters": adapters, "optimizer": held(moments)}
    state["ema"] = held(trainer.ema.shadow.values())
    mesh = trainer.layout.mesh()
    groups = {axis: mesh.get_group(axis) for axis in mesh.mesh_dim_names} | {"all": dist.group.WORLD}
    members = {axis: tuple(dist.get_process_group_ranks(group)) for axis, group in groups.items()}
    by_name = {group.group_name: members[axis] for axis, group in groups.items()}
    traffic = Counter()
    for entry in entries:
        group = by_name[entry["process_group"][0]]
        kind, dtype = family(entry["profiling_name"]), entry["input_dtypes"][0]
        is_bookkeeping = kind == "broadcast" or (kind == "reduce" and dtype not in ELEMENT_BYTES)
        if len(group) > 1 and not is_bookkeeping:
            size = math.prod(entry["input_sizes"][0]) * ELEMENT_BYTES.get(dtype, 1)
            traffic[kind, group] += size * (len(group) if kind == "gather" else 1)
    return state, traffic, members, sum(p.requires_grad for p in parameters)


def family(name):
    # gloo carries out a reduce-scatter as an all-reduce of its whole input, and records it as one.
    return next(word for word in ("gather", "reduce", "broadcast") if word in name)


def case(layout, **settings):
    name = ", ".join([repr(layout)[7:-1].partition(", tensor_plan")[0], *settings])
    return pytest.param(layout, settings, id=name or "one process")


def split(**options):
    return lk.Layout(**{"tensor": 2, "tensor_plan": toy.PLAN} | options)


CASES = [
    case(lk.Layout(replicate=2)),
    case(lk.Layout(replicate=2), micro_batch_size=1, optimizer="sgd"),
    case(lk.Layout(replicate=2), lora=None),
    case(lk.Layout(replicate=2, cpu_offload=True)),
    case(lk.Layout(shard=2)),
    case(lk.Layout(shard=2), precision="bf16"),
    case(lk.Layout(shard=2), precision="fp16", micro_batch_size=3),
    case(lk.Layout(shard=2), lora=None, micro_batch_size=2),
    case(lk.Layout(shard=2), lora=None, precision="bf16"),
    case(lk.Layout(shard=2), precision="bf16-mixed", optimizer="sgd"),
    case(lk.Layout(shard=2), lora=lk.LoRA(rank=3, targets=["up", "embed"], also_train=["head"])),
    case(lk.Layout(shard=2), lora=LAST_BLOCK),
    case(lk.Layout(shard=2, prefetch=2), lora=LAST_BLOCK),
    case(lk.Layout(shard=2, reshard=False), micro_batch_size=2),
    case(lk.Layout(shard=2, recompute=True)),
    case(lk.Layout(shard=2, cpu_offload=True)),
    case(lk.Layout(shard=2, blocks=[])),
    case(lk.Layout(shard=2, blocks=["layers.*.up"])),
    case(lk.Layout(shard=2, adapters="replicated"), micro_batch_size=2),
    case(split()),
    case(split(), model=uneven_split, micro_batch_size=3),
    case(split(recompute=True), lora=lk.LoRA(rank=2, targets=["up", "down"], dora=True)),
    case(split(tensor_plan=WHOLE_PLAN), lora=None),
    case(split(tensor_plan=WHOLE_PLAN), precision="bf16-mixed"),
    case(lk.Layout(shard=4)),  # An adapter of rank 2 leaves two ranks with nothing.
    case(lk.Layout(replicate=2, shard=2), batch_size=7, micro_batch_size=1),
    case(lk.Layout(replicate=2, shard=2), lora=None, micro_batch_size=1),
    case(lk.Layout(replicate=2, shard=2, adapters="replicated")),
    case(split(shard=2), precision="bf16"),
    case(split(shard=2, adapters="replicated"), micro_batch_size=2),
    case(split(replicate=2)),
]
LLAMAS = [case(lk.Layout(shard=2)), case(lk.Layout(tensor=2, recompute=True), precision="bf16")]


def check(ranks_of, layout, settings):
    settings = {"model": build, "lora": LORA, "batch_size": 8, "precision": "fp32", "ema": 0.9} | settings
    rows = [tuple(torch.randint(toy.VOCAB, (2, LENGTH))) for _ in range(3 * settings["batch_size"])]
    exp = lk.Experiment(data=rows, loss=loss, layout=layout, **settings)
    counted = ranks_of(layout.ranks).run(count_a_step, exp, preflight(exp, layout.ranks))
    plan = lk.plan(layout=layout, example=rows[0][0][None], **settings)

    predicted = plan.data.groupby(["rank", "kind"])["bytes"].sum()
    for rank, (state, *_) in enumerate(counted):
        assert {kind: predicted[rank, kind] for kind in state} == state
    _, traffic, members, tensors = counted[0]
    expected = Counter()
    for row in plan.traffic.query("purpose != 'bookkeeping'").itertuples():
        expected[family(row.kind), members[row.axis]] += row.bytes
    assert expected.keys() == traffic.keys() != set()
    for (kind, group), size in expected.items():
        # An all-reduce of gradients may carry an fp32 flag for each tensor, or DDP's dummy.
        flags = (0, 4, 4 * tensors) if kind == "reduce" else (0,)
        assert traffic[kind, group] - size in flags


@pytest.fixture(autouse=True)
def through_gloo(monkeypatch):
    monkeypatch.setenv("LORAKIT_SHARED_MEMORY", "0")


@pytest.mark.parametrize(("layout", "settings"), CASES)
def test_state_and_traffic_equal_those_counted(ranks_of, layout, settings):
    check(ranks_of, layout, settings)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "settings"), LLAMAS)
def test_state_and_traffic_of_a_llama_equal_those_counted(ranks_of, layout, settings):
    check(ranks_of, layout, {"model": llama, "lora": lk.LoRA(rank=2)} | settings)
