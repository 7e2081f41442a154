"""The lessons' exercises. `check(answer)` tries the function on real ranks, and says how it went."""

import tempfile
from dataclasses import dataclass

import tiny
import torch
import torch.distributed as dist
from torch import nn

import lorakit as lk

_CHECKS = {}


@dataclass
class Verdict:
    ok: bool
    message: str

    def __repr__(self):
        return f"{'✓' if self.ok else '✗'} {self.message}"


def check(answer):
    """Check the exercise that `answer` is named for. A wrong answer gets a hint, and raises nothing."""
    if answer.__name__ not in _CHECKS:
        return Verdict(False, f"No exercise is called {answer.__name__}. Keep the name that the lesson gave.")
    if "NotImplementedError" in answer.__code__.co_names:
        return Verdict(False, "Not tried yet. Replace the raise with your answer, and run the cell again.")
    try:
        hint = _CHECKS[answer.__name__](answer)
    except lk.LorakitError as error:
        return Verdict(False, f"Not yet. It didn't run to its end:\n{error}")
    return Verdict(False, f"Not yet. {hint}") if hint else Verdict(True, "Right, on real ranks.")


def _on_ranks(count):
    """Register a check that every rank runs. It returns a hint, or None if its rank's result is right."""

    def register(trial):
        def first_hint(answer):
            return next(filter(None, lk.launch(trial, answer, ranks=count, device="cpu")), None)

        _CHECKS[trial.__name__] = first_hint
        return trial

    return register


def _same(found, expected):
    try:
        found, expected = torch.as_tensor(found).float(), torch.as_tensor(expected).float()
    except (TypeError, ValueError, RuntimeError):
        return False
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=1e-6)


@_on_ranks(2)
def global_mean(answer):
    values = [[1.0, 2.0, 3.0], [10.0]][lk.rank()]
    found = answer(torch.tensor(values))
    if _same(found, 4.0):
        return None
    saw = f"With [1, 2, 3] on rank 0 and [10] on rank 1 the mean is 4, but rank {lk.rank()} got {found}."
    if _same(found, 6.0):
        return f"{saw} That is the mean of the means, in which 10 weighs as much as the other three together."
    if _same(found, sum(values) / len(values)):
        return f"{saw} That is its own mean. Use dist.all_reduce to hear from the others."
    return f"{saw} Add up the sums and the counts of all ranks, then divide."


@_on_ranks(1)
def merged_weight(answer):
    layer = nn.Sequential(nn.Linear(5, 3, bias=False))
    lk.inject(layer, lk.LoRA(rank=2, alpha=6))
    nn.init.normal_(layer[0].lora_B)
    weight, A, B = (getattr(layer[0], name).detach() for name in ("weight", "lora_A", "lora_B"))
    found = answer(weight.clone(), A.clone(), B.clone(), 6)
    if _same(found, layer(torch.eye(5)).T):
        return None
    if _same(found, weight + B @ A) or _same(found, weight + 6 * B @ A):
        return "The correction has the wrong size. Scale it by alpha / r, where r is the number of rows of A."
    return "A layer with that weight differs from the adapted one. Write W x + s B A x as one matrix times x."


@_on_ranks(2)
def average_gradients(answer):
    parameters = [nn.Parameter(torch.zeros(2)) for _ in range(3)]
    parameters[lk.rank()].grad = torch.full((2,), [2.0, 20.0][lk.rank()])
    parameters[2].grad = torch.full((2,), [100.0, 300.0][lk.rank()])
    answer(parameters)
    found = [None if parameter.grad is None else parameter.grad[0].item() for parameter in parameters]
    if found == [1, 10, 200]:
        return None
    saw = f"The ranks' gradients were [2, None, 100] and [None, 20, 300]. Rank {lk.rank()} now has {found}."
    if None in found:
        return f"{saw} A rank that skips a gradient pairs its next one with another parameter's. Send zeros."
    if found == [2, 20, 400]:
        return f"{saw} That is the sum. Divide by the number of ranks."
    return f"{saw} Both should have [1, 10, 200]: a missing gradient counts as zero."


@_on_ranks(4)
def my_rows(answer):
    hints = []
    for rows in (8, 7, 5, 2):
        layer = nn.Linear(1, rows, bias=False)
        layer.weight.data = torch.arange(float(rows))[:, None]
        whole = layer.weight.detach().clone()
        real = lk.parallelize(layer, lk.Layout(shard=4)).weight.to_local().detach()
        if not _same(found := answer(whole), real):
            given = found.flatten().int().tolist() if torch.is_tensor(found) else found
            hints.append(
                f"Of {rows} rows on 4 ranks, rank {lk.rank()} really holds {real.flatten().int().tolist()}, "
                f"and you gave it {given}. A slice's size is rows / ranks, rounded up."
            )
    return hints[0] if hints else None


@_on_ranks(4)
def my_examples(answer):
    batch, hints = list(range(8)), []
    for tensor in (1, 2, 4):
        dealt = next(iter(lk.loader(batch, lk.Layout(shard=4 // tensor, tensor=tensor), batch_size=8)))
        if not _same(found := answer(list(batch), tensor), dealt):
            hints.append(
                f"With tensor={tensor}, rank {lk.rank()} of 4 should get {dealt.tolist()}, and got {found}. "
                "Cut the batch into one run of examples per tensor group, not per rank."
            )
    return hints[0] if hints else None


@_on_ranks(2)
def whole_norm(answer):
    model = tiny.build(lk.Layout(shard=2))
    tiny.loss(model, tiny.dates()[[lk.rank()]]).backward()
    lk.sync_gradients(model)
    parts = [parameter.grad.to_local().clone() for parameter in tiny.trainable(model).values()]
    expected, own = lk.clip_gradients(model), torch.cat([part.flatten() for part in parts]).norm()
    added = own.clone()
    dist.all_reduce(added)
    if _same(found := answer(parts), expected):
        return None
    saw = f"The norm is {expected:.4f}, but rank {lk.rank()} got {found}."
    if _same(found, own):
        return f"{saw} That is the norm of its own shards. The ranks have to talk."
    if _same(found, added):
        return f"{saw} Norms don't add, but their squares do."
    return f"{saw} Add up the squares of all values on all ranks, then take the root."


@_on_ranks(2)
def update_average(answer):
    model = lk.parallelize(nn.Linear(3, 4, bias=False), lk.Layout(shard=2))
    ema, live = lk.EMA(model, 0.9), model.weight.detach().to_local()
    start = live.clone()
    shadow = start.clone()
    live += 1
    ema.update()
    answer(shadow, live.clone(), 0.9)
    if _same(shadow, ema.shadow["weight"]):
        return None
    if _same(shadow, start):
        return "The shadow hasn't changed. `shadow = ...` only renames; use `shadow += ...` or `shadow.mul_`."
    moved = (shadow - start).mean()
    return (
        f"The weights moved by 1, and your average by {moved:.2f}. A decay of 0.9 keeps 90% of the old value."
    )


@_on_ranks(2)
def state_to_save(answer):
    def start():
        torch.manual_seed(0)
        model = lk.parallelize(nn.Linear(3, 4), lk.Layout(shard=2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        return model, optimizer, scheduler, lk.EMA(model, 0.5)

    def three_steps(model, optimizer, scheduler, ema):
        for _ in range(3):
            model(torch.ones(3)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            ema.update()
        return model.weight.full_tensor(), ema.weights()["weight"]

    original, resumed = start(), start()
    three_steps(*original)
    state = answer(*original)
    with tempfile.TemporaryDirectory(prefix="lorakit-") as folder:
        shared = [folder]
        dist.broadcast_object_list(shared)
        lk.save(f"{shared[0]}/checkpoint", state)
        lk.load(f"{shared[0]}/checkpoint", answer(*resumed))
        dist.barrier()
    if all(map(_same, three_steps(*resumed), three_steps(*original))):
        return None
    losses = ["the weights", "AdamW's averages", "its place in the schedule", "the EMA"]
    lost = [what for what, part in zip(losses, original, strict=True) if part not in state.values()]
    return f"The resumed run went another way. It lost {' and '.join(lost) or 'some of its state'}."


def _verified(answer):
    parity = lk.verify(answer, device="cpu")
    return None if parity.ok else "\n".join(parity.text().splitlines()[:2])


_CHECKS["train_with_ema"] = _verified


@_on_ranks(2)
def gathered_bytes(answer):
    hints = []
    for reshard, micro_batches in ((True, 1), (False, 1), (True, 3)):
        model = tiny.build(lk.Layout(shard=2, reshard=reshard))
        blocks = sum(parameter.numel() * 4 for parameter in model.model.layers.parameters())
        rest = sum(parameter.numel() * 4 for parameter in model.parameters()) - blocks
        optimizer = torch.optim.SGD(tiny.trainable(model).values())
        with tempfile.TemporaryDirectory(prefix="lorakit-") as folder:
            shared = [folder]
            dist.broadcast_object_list(shared)
            with lk.record(f"{shared[0]}/run", model, optimizer) as log:
                for index in range(micro_batches):
                    tiny.loss(model, tiny.dates()[[index]]).backward()
                optimizer.step()
                log(loss=0)
            measured = tiny.traffic(f"{shared[0]}/run")["all-gather"]
            dist.barrier()
        if (found := answer(blocks, rest, micro_batches, reshard)) != measured:
            hints.append(
                f"With blocks={blocks}, rest={rest}, micro_batches={micro_batches} and reshard={reshard}, "
                f"the ranks gathered {measured} bytes, and you said {found}. Each micro-batch gathers "
                "everything for its forward, and for its backward whatever was dropped in between."
            )
    return hints[0] if hints else None
