"""How each exercise is tested. A trial returns None for a right answer, and else says what went wrong.

It always says what it expected and what it got. It names a cause only if that cause gives the same result.
"""

import tempfile

import tiny
import torch
import torch.distributed as dist
from torch import nn

import lorakit as lk

TRIALS = {}


def _on_ranks(count):
    """Register a check that every rank runs. It returns a hint, or None if its rank's result is right."""

    def register(trial):
        def first_hint(answer):
            return next(filter(None, lk.launch(trial, answer, ranks=count, device="cpu")), None)

        TRIALS[trial.__name__] = first_hint
        return trial

    return register


def _same(found, expected):
    """Equal values. One number or none is the same in any shape."""
    try:
        found, expected = torch.as_tensor(found).float(), torch.as_tensor(expected).float()
    except (TypeError, ValueError, RuntimeError):
        return False
    if found.numel() == expected.numel() <= 1:
        found, expected = found.flatten(), expected.flatten()
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-5, atol=1e-6)


def _first(hints):
    """Every trial is run first, so that the ranks make the same calls whatever their results."""
    return next(filter(None, list(hints)), None)


def _shown(value, most=16):
    """A value as text. A tensor is written as rounded numbers, and a long one is cut short."""
    if not torch.is_tensor(value):
        return f"{value:.6g}" if isinstance(value, float) else repr(value)
    numbers = [f"{number:.6g}" for number in value.flatten()[:most].tolist()]
    if value.dim() == 0:
        return numbers[0]
    listed = f"[{', '.join(numbers + ['...'] * (value.numel() > most))}]"
    return listed if value.dim() == 1 and len(value) <= most else f"{listed} of shape {tuple(value.shape)}"


def _mismatch(given, expected, found, causes=()):
    """Report a wrong result. `causes` pairs the result that each known mistake gives with words about it."""
    report = f"{given}\n  Expected: {_shown(expected)}\n  Got:      {_shown(found)}"
    if found is None:
        return f"{report}\nYour function returned nothing."
    return "\n".join([report, *[words for result, words in causes if _same(found, result)][:1]])


@_on_ranks(2)
def global_mean(answer):
    def hint(first, second):
        mine, mean = torch.tensor([first, second][lk.rank()]), torch.tensor(first + second).mean()
        if _same(found := answer(mine.clone()), mean):
            return None
        of_means = (torch.tensor(first).mean() + torch.tensor(second).mean()) / 2
        causes = [
            (of_means, "That is the mean of the means, which gives too much weight to the shorter list."),
            (mine.mean(), "That is its own mean. Use dist.all_reduce to include the other rank's values."),
            (sum(first + second), "That is the sum. Divide it by the number of values on all ranks."),
        ]
        given = f"Rank 0 was given {first}, and rank 1 {second}. This is the result on rank {lk.rank()}."
        return _mismatch(given, mean, found, causes)

    return _first([hint([1.0, 2.0, 3.0], [10.0]), hint([0.5, 2.0], [1.0, 3.0, 7.0])])


@_on_ranks(1)
def merged_weight(answer):
    def hint(rank, alpha):
        torch.manual_seed(0)
        layer = nn.Sequential(nn.Linear(5, 3, bias=False))
        lk.inject(layer, lk.LoRA(rank=rank, alpha=alpha))
        weight, A, B = (getattr(layer[0], name).detach() for name in ("weight", "lora_A", "lora_B"))
        for matrix in (weight, A, B):
            matrix.random_(-3, 4)  # Whole numbers are easier to compare by eye.
        given = f"The weight was 3 x 5, A was {rank} x 5, B was 3 x {rank}, and alpha was {alpha}."
        try:
            found = answer(weight.clone(), A.clone(), B.clone(), alpha)
        except RuntimeError as error:
            if "cannot be multiplied" not in str(error):
                raise
            return f"{given} PyTorch said: {error}. Of the two products, only B @ A has the weight's shape."
        if _same(found, expected := layer(torch.eye(5)).T):
            return None
        scaled = "Your correction is B @ A times {:.3g}. The factor should be alpha / r, and A has r rows."
        causes = [(weight + s * B @ A, scaled.format(s)) for s in (1, alpha, alpha / 3, alpha / 5, 3)]
        causes.append((alpha / rank * B @ A, "That is the correction alone. Add it to the weight."))
        return _mismatch(given, expected, found, causes)

    return _first([hint(2, 8), hint(4, 2)])


@_on_ranks(2)
def average_gradients(answer):
    parameters = [nn.Parameter(torch.zeros(2)) for _ in range(3)]
    pattern = torch.tensor([1.0, -3.0])
    parameters[lk.rank()].grad = [2.0, 20.0][lk.rank()] * pattern
    parameters[2].grad = [100.0, 300.0][lk.rank()] * pattern
    answer(parameters)
    means = [1.0, 10.0, 200.0]
    if all(_same(p.grad, mean * pattern) for p, mean in zip(parameters, means, strict=True)):
        return None
    found = [None if p.grad is None else p.grad.flatten()[0].item() for p in parameters]
    given = (
        "The gradients of three parameters began with [2, None, 100] on rank 0, and with [None, 20, 300] on "
        f"rank 1. These are the same entries on rank {lk.rank()} afterwards."
    )
    if found == means:
        expected = torch.stack([mean * pattern for mean in means])
        given = f"These are the gradients of three parameters on rank {lk.rank()}, after your function."
        return _mismatch(given, expected.tolist(), [p.grad.tolist() for p in parameters])
    report = _mismatch(
        given, means, found, [([2, 20, 400], "That is the sum. Divide by the number of ranks.")]
    )
    if found[2] == [100, 300][lk.rank()]:
        return f"{report}\nThe last gradient is still its own: the average never reached `.grad`."
    if None in found and all(value in (None, mean) for value, mean in zip(found, means, strict=True)):
        return f"{report}\nThe other averages are right. Where `.grad` was None, store the average in it too."
    if None in found:
        return f"{report}\nOne gradient is still None. Send zeros for it, so that the ranks' calls match."
    return report


@_on_ranks(4)
def my_rows(answer):
    def hint(rows):
        layer = nn.Linear(1, rows, bias=False)
        layer.weight.data = torch.arange(float(rows))[:, None]
        whole = layer.weight.detach().clone()
        real = lk.parallelize(layer, lk.Layout(shard=4)).weight.to_local().detach()
        given = f"The weight had {rows} rows, each holding its own number. This is rank {lk.rank()} of 4."
        try:
            found = answer(whole.clone())
        except IndexError as error:
            report = f"{given}\n  Expected: {_shown(real)}\n  Got:      IndexError: {error}"
            is_short = len(whole.chunk(4)) <= lk.rank()
            return report + "\nHere `chunk` would make fewer pieces than ranks." * is_short
        if _same(found, real):
            return None
        size, rounding = rows // 4, "A full slice has rows / ranks rows, rounded up."
        causes = [
            (real.flatten(), "Those are the right rows, but they should keep their two dimensions."),
            (whole[size * lk.rank() : size * (lk.rank() + 1)], f"Your slice is too short. {rounding}"),
            (whole.tensor_split(4)[lk.rank()], f"That is the most even split, but not FSDP2's. {rounding}"),
        ]
        return _mismatch(given, real, found, causes)

    return _first(map(hint, (8, 7, 5, 2)))


@_on_ranks(4)
def my_examples(answer):
    def hint(tensor, size):
        batch, layout = list(range(10, 10 + size)), lk.Layout(shard=4 // tensor, tensor=tensor)
        share = next(iter(lk.loader(batch, layout, batch_size=size))).tolist()
        found = answer(list(batch), tensor)
        both = [None] * 4
        dist.all_gather_object(both, (share, [int(example) for example in (() if found is None else found)]))
        expected, by_rank = map(list, zip(*both, strict=True))
        if any(by_rank[rank] != by_rank[rank - rank % tensor] for rank in range(4)):
            why = f"Ranks 0 to {tensor - 1} are one tensor group, and a group's ranks need the same examples."
            if all(len(part) == size // 4 for part in by_rank):
                why += " Cut the batch into one part per tensor group, not per rank."
        elif sorted(example for part in by_rank[::tensor] for example in part) != batch:
            why = "Together, the tensor groups must have every example once."
        elif any(len(part) != len(share) for part in by_rank):
            why = f"Each group should get {len(share)} examples."
        else:
            return None
        given = f"The batch was {batch}, and tensor was {tensor}. These are the four ranks' examples."
        return f"{_mismatch(given, expected, by_rank)}\n{why} You may choose which group gets which examples."

    return _first([hint(1, 8), hint(2, 8), hint(4, 8), hint(2, 12)])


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
    causes = [
        (own, "That is the norm of its own shards. Use dist.all_reduce to include the other rank's."),
        (expected**2, "That is its square. Take the square root."),
        (added, "That is the sum of the ranks' norms. Add their squares instead, and then take the root."),
    ]
    given = f"Two ranks each had half of the tiny model's gradient. This is the norm on rank {lk.rank()}."
    return _mismatch(given, expected, found, causes)


@_on_ranks(2)
def update_average(answer):
    def hint(decay):
        model = lk.parallelize(nn.Linear(3, 4, bias=False), lk.Layout(shard=2))
        live = model.weight.detach().to_local().random_(-5, 6)  # Whole numbers are easier to compare by eye.
        ema, start = lk.EMA(model, decay), live.clone()
        live += torch.arange(1, 7).view_as(live)
        ema.update()
        shadow, passed = start.clone(), live.clone()
        answer(shadow, passed, decay)
        if not _same(passed, live):
            return _mismatch("Your function changed `live`, which training still needs.", live, passed)
        if _same(shadow, expected := ema.shadow["weight"]):
            return None
        unchanged = "It hasn't changed. `shadow = ...` only renames; `shadow += ...` works in place."
        swapped = f"The two shares are swapped. A decay of {decay} keeps {decay:.0%} of the old shadow."
        causes = [(start, unchanged), (start.lerp(live, decay), swapped)]
        other = start.clone()
        answer(other, live + 1, decay)
        causes.append((other, "Your result is the same whatever the live weights are."))
        given = f"The shadow was {_shown(start.flatten())}, live was {_shown(live.flatten())}, "
        given += f"and decay was {decay}. This is the shadow afterwards."
        return _mismatch(given, expected, shadow, causes)

    return _first(map(hint, (0.9, 0.75)))


def _equal(a, b):
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if torch.is_tensor(a) and torch.is_tensor(b):
        return _same(*(each.to_local() if hasattr(each, "to_local") else each for each in (a, b)))
    return type(a) is type(b) and a == b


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
    if not isinstance(state := answer(*original), dict):
        return f"Your function should return a dict, but it returned {type(state).__name__}."
    names = ["the weights", "AdamW's averages", "its place in the schedule", "the EMA"]
    advice = ""
    if any(isinstance(value, dict | list | tuple) for value in state.values()):
        advice = "\nGive each object its own key, and pass the object itself instead of its `state_dict()`."
    with tempfile.TemporaryDirectory(prefix="lorakit-") as folder:
        shared = [folder]
        dist.broadcast_object_list(shared)
        try:
            lk.save(f"{shared[0]}/checkpoint", state)
            lk.load(f"{shared[0]}/checkpoint", answer(*resumed))
        except lk.LorakitError as error:
            return f"lorakit refused your dict: {error}{advice}"
        dist.barrier()
    parts = zip(names, original, resumed, strict=True)
    missing = [name for name, saved, loaded in parts if not _equal(saved.state_dict(), loaded.state_dict())]
    lost = ", ".join([*missing[:-2], " and ".join(missing[-2:])])
    results = zip(["the weights", "the EMA"], three_steps(*original), three_steps(*resumed), strict=True)
    for what, expected, found in results:
        if not _same(found, expected):
            given = f"Three steps after resuming, the first row of {what} differs from the original run's."
            return f"{_mismatch(given, expected[0], found[0])}\nThe resumed run lost {lost}.{advice}"
    return None


def _one_process_with_ema():
    model = tiny.build()
    optimizer, ema = torch.optim.AdamW(tiny.trainable(model).values(), lr=5e-3), lk.EMA(model, 0.9)
    for step in range(2):
        tiny.loss(model, tiny.dates()[4 * step : 4 * step + 4]).backward()
        optimizer.step()
        optimizer.zero_grad()
        ema.update()


def _verified(answer):
    """Against a right loop: an answer compared with itself would keep its faults on both sides."""
    parity = lk.verify(answer, reference=_one_process_with_ema, device="cpu")
    if parity.ok:
        return None
    first = parity.first_mismatch
    report = f"{parity.text().splitlines()[0]}."
    if first.tolerance:
        report += f"\n  Expected: a relative error of at most {first.tolerance:.2g}"
        report += f"\n  Got:      {first.error:.2g}"
    report += f"\n{first.cause}"
    if first.kind.startswith("ema"):
        report += "\nThe correct loop updates the EMA once a step, after the optimizer's step."
    return report


TRIALS["train_with_ema"] = _verified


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
            measured = int(tiny.traffic(f"{shared[0]}/run")["all-gather"])
            dist.barrier()
        if not _same(found := answer(blocks, rest, micro_batches, reshard), measured):
            once, twice = rest + blocks, rest + 2 * blocks
            causes = [
                (measured / micro_batches, "That is one pass. Each micro-batch gathers the weights again."),
                (micro_batches * once, "That leaves out the backward pass, which gathers freed blocks."),
                (micro_batches * twice, "The blocks are gathered a second time only if they were freed."),
                (micro_batches * 2 * once, "That counts `rest` twice, but it is kept for the backward pass."),
                (measured - (micro_batches - 1) * rest, "Each micro-batch gathers `rest` again too."),
            ]
            given = f"The arguments were {blocks=}, {rest=}, {micro_batches=} and {reshard=}."
            hints.append(_mismatch(given, measured, found, causes))
    return hints[0] if hints else None


@_on_ranks(1)
def round_block(answer):
    def hint(block):
        expected, levels = tiny.rounded_to_4_bits(block[None])[0], tiny.nf4_levels()
        found = answer(block.clone(), levels.clone())
        if torch.is_tensor(found) and found.numel() == len(block):
            found = found.flatten()  # The lesson's own code makes each block a row of a matrix.
        if _same(found, expected):
            return None

        def codes(scale):
            return (block[:, None] / scale - levels).abs().argmin(1)

        scale, largest = block.abs().max(), block.max()
        causes = [
            (codes(scale), "Those are the codes. Look up their levels, and multiply by the block's scale."),
            (levels[codes(scale)], "Those are the levels. Multiply them by the block's scale again."),
            (levels[codes(1)], "The levels run from -1 to 1. Divide the block by its scale first."),
            (
                levels[codes(largest)] * largest,
                "Your scale is block.max(), but the number that is furthest from zero may be negative.",
            ),
        ]
        return _mismatch(f"The block was {_shown(block)}.", expected, found, causes)

    block = torch.randn(64, generator=torch.Generator().manual_seed(0)) / 10
    return _first(map(hint, (block, -3 * block)))


@_on_ranks(1)
def dpo_loss(answer):
    logprobs = torch.tensor([[-2.0, -5, -9], [-7, -4, -8], [-3, -8, -6], [-5, -6, -4]])
    chosen, rejected, chosen_before, rejected_before = logprobs
    gain = (chosen - chosen_before) - (rejected - rejected_before)

    def losses(margin):
        return torch.log1p(torch.exp(-margin))

    def hint(beta):
        expected = losses(beta * gain).mean()
        if _same(found := answer(*logprobs.clone(), beta), expected):
            return None
        sign = "A sign is wrong. The loss is positive, and falls as the chosen answer gains."
        causes = [
            (losses(beta * gain), "Those are the pairs' losses. Return their mean."),
            (losses(beta * gain).sum(), "That is the sum of the pairs' losses. Return their mean."),
            (losses(beta * (chosen - rejected)).mean(), "That uses no reference. Use each answer's gain."),
            (losses(beta * gain.mean()), "That is the loss of the mean margin. Take the mean last."),
            (losses(-beta * gain).mean(), sign),
            (-expected, sign),
            (losses(gain).mean(), "That leaves out beta, which multiplies the difference between the gains."),
        ]
        given = f"The four tensors were {', '.join(map(_shown, logprobs))}, and beta was {beta}."
        return _mismatch(given, expected, found, causes)

    return _first(map(hint, (0.1, 0.5)))


@_on_ranks(1)
def without_start(answer):
    def hint(decay, steps):
        start, *lives = torch.randint(
            1, 10, (steps + 1, 3), generator=torch.Generator().manual_seed(0)
        ).float()
        average = start
        for live in lives:
            average = average.lerp(live, 1 - decay)
        shares = decay ** torch.arange(steps - 1.0, -1, -1)
        expected = shares @ torch.stack(lives) / shares.sum()
        if _same(found := answer(average.clone(), start.clone(), decay, steps), expected):
            return None
        left = 1 - decay**steps
        causes = [
            (expected * left, f"The start is gone, but the other shares add up to {left:.3g}, and not to 1."),
            (average / left, "The start is still in it. Subtract its share before you divide."),
        ]
        given = f"The start was {_shown(start)}. After {steps} steps with a decay of {decay}, "
        return _mismatch(f"{given}the average was {_shown(average)}.", expected, found, causes)

    return _first([hint(0.5, 2), hint(0.9, 5)])


@_on_ranks(1)
def packing_mask(answer):
    def hint(lengths):
        same_example = torch.block_diag(*(torch.ones(length, length) for length in lengths)).bool()
        expected, found = same_example.tril(), answer(list(lengths))
        given = f"The lengths were {lengths}. These are the mask's rows, one after another."
        if not _same(found, expected):
            causes = [
                (torch.ones_like(expected).tril(), "That lets a token read earlier examples too."),
                (same_example, "That lets a token read the later tokens of its example too."),
                (expected.T, "That is the transpose. Row i should say what token i may read."),
                (expected.tril(-1), "A token may also read itself."),
                (~expected, "That is the opposite. True should mean that the token may be read."),
            ]
            return _mismatch(given, expected, found, causes)
        if (dtype := torch.as_tensor(found).dtype) != torch.bool:
            why = "Attention adds a mask of numbers to its scores, which hides nothing. Use `.bool()`."
            return f"{_mismatch('The values are right, but their type is not.', torch.bool, dtype)}\n{why}"
        return None

    return _first(map(hint, ([2, 2], [1, 3], [3, 1, 4], [3])))


@_on_ranks(2)
def zero_step(answer):
    start, lr = torch.tensor([1.0, 2.0, 3.0, 4.0]), 0.5
    # By step, and then by rank.
    gradients = torch.tensor([[[2.0, 0, 4, 8], [6, 4, -8, 4]], [[1, 3, 0, -2], [3, -1, 2, 8]]])

    def in_one_process(steps, momentum=0.9):
        weight = start.clone()
        optimizer = torch.optim.SGD([weight], lr=lr, momentum=momentum)
        for weight.grad in steps.clone():
            optimizer.step()
        return weight

    found, momentum, means = start.clone(), torch.zeros(2), gradients.mean(1)
    for by_rank in gradients:
        answer(found, by_rank[lk.rank()].clone(), momentum, lr)
    if _same(found, expected := in_one_process(means)):
        return None
    is_mine = torch.arange(4) // 2 == lk.rank()
    causes = [
        (start, "The weight hasn't changed. `weight = ...` only renames it, so change it in place."),
        (expected.where(is_mine, start), "Only this rank's shard has changed. All-gather the new shards."),
        (
            in_one_process(gradients.sum(1)),
            "That uses the sum of the gradients. Divide by the number of ranks.",
        ),
        (in_one_process(means, momentum=0), "The momentum was lost between the steps. Change it in place."),
    ]
    given = f"Two ranks took two steps from {_shown(start)}. This is the weight on rank {lk.rank()}."
    return _mismatch(given, expected, found, causes)


@_on_ranks(4)
def whole_head(answer):
    def hint(tokens, width):
        whole = 100 * torch.arange(4.0)[:, None, None] + torch.arange(4.0 * tokens * width).view(-1, width)
        mine, expected = whole.chunk(4, dim=1)[lk.rank()].contiguous(), whole[lk.rank()]
        if _same(found := answer(mine.clone()), expected):
            return None
        by_rank = expected.view(4, tokens, width)
        causes = [
            (mine.flatten(0, 1), "Those are this rank's own tokens. Return what the all-to-all received."),
            (mine[lk.rank()], "That is the right head, but only for this rank's own tokens."),
            (by_rank, "Those are the right values. Join the first two dimensions into one."),
            (by_rank.transpose(0, 1).flatten(0, 1), "The tokens are out of order. Rank 0's all come first."),
        ]
        given = (
            f"Each of 4 ranks had {tokens} tokens, and head h counted up from 100 * h along the sequence. "
        )
        return _mismatch(f"{given}This is the result on rank {lk.rank()}.", expected, found, causes)

    return _first([hint(2, 1), hint(3, 2)])
