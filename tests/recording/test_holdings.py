"""The replay's bytes against what the ranks really held, found without any of the recorder's means."""

from contextlib import nullcontext

import pytest
import torch
from measured_model import LAYOUTS, PLAN, trainable
from torch import nn
from torch.utils.checkpoint import checkpoint

import lorakit as lk

WIDTH, HIDDEN, BLOCKS, RANK = 8, 44, 4, 4
NAMES = [f"blocks.{number}" for number in range(BLOCKS)]
WHOLE = 4 * 2 * (WIDTH * HIDDEN + RANK * (WIDTH + HIDDEN))
CASES = {name: LAYOUTS[name] for name in ("ddp", "fsdp", "fsdp-recomputed")} | {
    "kept": {"shard": 2, "reshard": False},
    "tensor": {"tensor": 2, "tensor_plan": PLAN},
}
MORE_CASES = {name: LAYOUTS[name] for name in ("one", "replicated-adapters", "hsdp", "fsdp-tensor")}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))

    def forward(self, x, call=lambda block, x: block(x)):
        for block in self.blocks:
            x = call(block, x)
        return x.sum()


def storages(tensors):
    """The storages of these tensors that have memory, by address."""
    found = (getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors)
    return {storage.data_ptr(): storage.nbytes() for storage in found if storage.nbytes()}


def own_bytes(tensors):
    return sum(getattr(tensor, "_local_tensor", tensor).nbytes for tensor in tensors if tensor is not None)


def saved_in_graph(output):
    """Walk autograd's graph, and ask each node what it has saved."""
    nodes, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    saved = [getattr(node, name) for node in nodes for name in dir(node) if name.startswith("_saved_")]
    return storages(tensor for tensor in saved if torch.is_tensor(tensor))


class Witness:
    """Looks from inside the model, when a block has computed and when backward has reached its input."""

    def __init__(self, model, optimizer, ema, *, walks_graph):
        self.model, self.optimizer, self.ema, self.walks_graph = model, optimizer, ema, walks_graph
        self.shards = {name: list(model.get_submodule(name).parameters()) for name in NAMES}
        self.copies = {name: [] for name in NAMES}
        self.seen = {}

    def call(self, block, x):
        name = NAMES[list(self.model.blocks).index(block)]
        if name != NAMES[0]:
            x = x.clone()  # Its hook runs before any of the previous block's.
            x.register_hook(lambda _: self.look("backward done", name))
        # This runs before FSDP2's hook frees the block.
        with block.register_forward_hook(lambda _, __, out: self.computed(name, out), prepend=True):
            return block(x)

    def computed(self, name, output):
        now = self.model.get_submodule(name).parameters()
        self.copies[name] = [each for each, shard in zip(now, self.shards[name]) if each is not shard]  # noqa: B905
        self.look("forward", name)
        if self.walks_graph:
            weights = storages(
                p for group in (self.shards, self.copies) for each in group.values() for p in each
            )
            saved = saved_in_graph(output)
            self.seen["forward", name]["activations"] = sum(saved[at] for at in saved.keys() - weights.keys())

    def look(self, *moment):
        shards = [shard for block in self.shards.values() for shard in block]
        copies = [copy for block in self.copies.values() for copy in block]
        moments = [state[key] for state in self.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
        self.seen[moment] = {
            "base": own_bytes(shard for shard in shards if not shard.requires_grad),
            "adapters": own_bytes(shard for shard in shards if shard.requires_grad),
            "gathered": sum(storages(copies).values()),
            "gradients": own_bytes(each.grad for each in shards + copies),
            "optimizer": own_bytes(moments),
            "ema": own_bytes(self.ema.shadow.values()),
        }


def adapted():
    torch.manual_seed(0)
    model = Net()
    lk.inject(model, lk.LoRA(rank=RANK))
    return model


def train(path, options, micro_batches=1):
    """Two steps. With no `path`, nothing of the recorder runs, and the witness's notes are returned."""
    layout = lk.Layout(**options)
    model = lk.parallelize(adapted(), layout)
    optimizer, ema = torch.optim.Adam(trainable(model).values()), lk.EMA(model, 0.5)
    witness = Witness(model, optimizer, ema, walks_graph=not layout.recompute)
    look = (lambda *_: None) if path else witness.look
    with lk.record(path, model, optimizer, ema=ema) if path else nullcontext(dict) as log:
        for _ in range(2):
            look("start", "")
            for left in reversed(range(micro_batches)):
                x = torch.ones(3 + 2 * layout.data_rank(), WIDTH)
                with lk.no_sync(model) if left else nullcontext():
                    loss = model(x) if path else model(x, witness.call)
                    loss.backward()
            lk.sync_gradients(model)
            optimizer.step()
            look("optimizer", "")
            optimizer.zero_grad()
            ema.update()
            look("ema", "")
            log(loss=loss)
    return witness.seen


def replay_of(ranks_of, path, options, micro_batches=1):
    ranks = ranks_of(options.get("replicate", 1) * options.get("shard", 1) * options.get("tensor", 1))
    ranks.run(train, path, options, micro_batches)
    return ranks, lk.Run(path).replay()


def totals(view, step=2):
    return view.data.query(f"step == {step}").pivot(index=["event", "rank"], columns="holds", values="bytes")


@pytest.mark.parametrize(
    "options",
    [pytest.param(options, id=name) for name, options in CASES.items()]
    + [pytest.param(options, id=name, marks=pytest.mark.full) for name, options in MORE_CASES.items()],
)
def test_bytes_are_what_the_ranks_held_in_a_run_that_was_not_recorded(ranks_of, tmp_path, options):
    ranks, view = replay_of(ranks_of, tmp_path, options)
    events, held = view.events(), totals(view)
    prefetches = options.get("shard", 1) > 1 and options.get("reshard", True)
    for rank, seen in enumerate(ranks.run(train, None, options)):
        assert len(seen) == 2 * BLOCKS + 2
        for (kind, module), expected in seen.items():
            mine = events[(events.module == module) & ((events.kind == kind) | (kind == "backward done"))]
            event = mine.event.max()
            if kind == "backward done" and prefetches:
                # The next block waits in an all-gather's output, which the witness can't see.
                expected["gathered"] += seen["forward", module]["gathered"]
            assert held.loc[event, rank][list(expected)].to_dict() == expected, (kind, module)
    assert not held.loc[events.event.max()][["activations", "gathered", "gradients"]].any().any()
    by_block = view.blocks("peak").groupby(["rank", "holds"]).bytes.sum().unstack()
    assert by_block.equals(held.loc[held.sum(axis=1).idxmax()[0]])


@pytest.mark.parametrize(
    ("options", "in_forward", "in_backward", "gathers"),
    [({}, 1, 2, 2), ({"prefetch": 2}, 3, 3, 2), ({"reshard": False}, BLOCKS, BLOCKS, 1)],
    ids=str,
)
def test_reshard_and_prefetch_set_how_many_blocks_are_whole(
    ranks_of, tmp_path, options, in_forward, in_backward, gathers
):
    _, view = replay_of(ranks_of, tmp_path, {"shard": 2, **options})
    events, gathered = view.events().set_index("event", drop=False), totals(view)["gathered"].unstack()
    for kind, blocks in (("forward", in_forward), ("backward", in_backward)):
        assert gathered[events.kind == kind].max().tolist() == [blocks * WHOLE] * 2
    assert (events.kind == "all-gather").sum() == gathers * BLOCKS
    assert events.sentence.str.contains("ahead of its turn").any() == (options != {"reshard": False})


def test_recomputation_keeps_inputs_and_brings_back_one_block_at_a_time(ranks_of, tmp_path):
    _, view = replay_of(ranks_of, tmp_path, {"shard": 2, "recompute": True})
    events, activations = view.events().set_index("event", drop=False), totals(view)["activations"].unstack()
    for rank, rows in enumerate((3, 5)):
        # A block saves its input, tanh's output, and each adapter's narrow middle.
        block_input, inside = 4 * rows * WIDTH, 4 * rows * (HIDDEN + 2 * RANK)
        inputs = [block_input * (number + 1) for number in range(BLOCKS)]
        assert activations[rank][(events.kind == "forward") & events.module.isin(NAMES)].tolist() == inputs
        assert activations[rank][events.kind == "recompute"].tolist() == [n + inside for n in inputs[::-1]]


def test_gradients_stay_whole_until_the_last_micro_batch(ranks_of, tmp_path):
    _, view = replay_of(ranks_of, tmp_path, {"shard": 2}, micro_batches=4)
    events, gradients = view.events().set_index("event", drop=False), totals(view)["gradients"].unstack()
    whole = BLOCKS * 4 * 2 * RANK * (WIDTH + HIDDEN)
    assert gradients[events.kind == "micro-batch"].values.tolist() == [[whole, whole]] * 3
    assert gradients[events.kind == "optimizer"].values.tolist() == [[whole // 2, whole // 2]]
    assert (
        events.query("kind == 'reduce-scatter'").event.min()
        > events.query("kind == 'micro-batch'").event.max()
    )
    assert "Of 4 micro-batches, the picture has 1 and 4" in view.text()


def untidy_loop(path):
    """Torch's own DDP and checkpoints, a block that one rank skips, and forwards that train nothing."""
    model = adapted()
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(trainable(model).values(), lr=0.1)

    def call(block, x):
        is_skipped = lk.rank() == 0 and block is model.blocks[1]
        return x if is_skipped else checkpoint(block, x, use_reentrant=False)

    with lk.record(path, wrapped, optimizer) as log:
        for _ in range(2):
            loss = wrapped(torch.ones(3, WIDTH), call)
            with torch.no_grad():
                model(torch.ones(3, WIDTH))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log(loss=loss)
    return torch.utils.checkpoint._recomputation_hook.__module__


def test_own_loop_in_which_the_ranks_differ_is_lined_up(two_ranks, tmp_path):
    assert two_ranks.run(untidy_loop, tmp_path) == ["torch.utils.checkpoint"] * 2
    view = lk.Run(tmp_path).replay()
    events = view.events().query("module != '(model)'")
    assert view.events().query("module == '(model)'").kind.tolist() == ["forward"]
    backward = ["recompute", "backward"] * BLOCKS
    assert events.kind.tolist() == [
        "start",
        *["forward"] * BLOCKS,
        "zero_grad",
        *backward,
        "all-reduce",
        "optimizer",
    ]
    assert events.sentence.str.contains("only rank 1").tolist() == (events.module == NAMES[1]).tolist()
    after_forward = events.query("kind == 'zero_grad'").event.item()
    skipped = view.blocks(after_forward).query("module == 'blocks.1' and holds == 'activations'")
    assert skipped.bytes.tolist() == [0, 4 * 3 * WIDTH]


@pytest.mark.full
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_model_that_the_user_compiled_has_the_events_of_the_plain_one(tmp_path):
    def kinds(model, path):
        optimizer = torch.optim.SGD(trainable(model).values(), lr=0.1)
        with lk.record(path, model, optimizer) as log:
            for _ in range(3):
                loss = model(torch.ones(3, WIDTH))
                loss.backward()
                optimizer.step()
                log(loss=loss)
        return lk.Run(path).replay().events()[["kind", "module"]]

    compiled = kinds(torch.compile(adapted(), backend="aot_eager"), tmp_path / "compiled")
    assert compiled.equals(kinds(adapted(), tmp_path / "plain"))
