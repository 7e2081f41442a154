"""Answers to the exercises, as edits of a lesson's solution: old text and new, or None and a body."""

_UPDATE_LAST = "        optimizer.step()\n        optimizer.zero_grad()\n        ema.update()"
_ALL = '"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": ema'
_STATES = _ALL.replace(", ", ".state_dict(), ") + ".state_dict()"

OTHER_WAYS = {
    "global_mean": [("total_and_count[0] /", "total_and_count[:1] /"), ("t[1]", "t[1].item()")],
    "merged_weight": [
        (None, "return torch.addmm(weight, B, A, alpha=alpha / B.shape[1])"),
        (None, "weight += alpha / A.shape[0] * B @ A; return weight"),
    ],
    "average_gradients": [
        ("parameter.grad /= lk.world_size()", "parameter.grad = parameter.grad / 2"),
        ("torch.zeros_like(parameter)", "0 * parameter.detach()"),
    ],
    "my_rows": [
        (None, "return [*weight.chunk(4), *[torch.empty(0)] * 4][lk.rank()]"),
        (None, "return weight[torch.arange(len(weight)) // ((len(weight) + 3) // 4) == lk.rank()]"),
    ],
    "my_examples": [
        ("batch[size * data_rank : size * (data_rank + 1)]", "batch[data_rank::data_size]"),
        (None, "return torch.tensor(batch).chunk(4 // tensor)[lk.rank() // tensor]"),
    ],
    "whole_norm": [("squares.sqrt()", "squares.item() ** 0.5"), ("squares.sqrt()", "squares.sqrt().view(1)")],
    "update_average": [
        (None, "shadow.lerp_(live, 1 - decay)"),
        (None, "shadow[:] = decay * shadow + (1 - decay) * live"),
    ],
    "state_to_save": [
        (_ALL, '"a": model, "b": optimizer, "c": scheduler, "d": ema, "step": 3'),
    ],
    "train_with_ema": [
        ("optimizer.zero_grad()\n        ema.update()", "ema.update()\n        optimizer.zero_grad()"),
        ("parameter.grad /= lk.world_size()", "parameter.grad.mul_(1 / dist.get_world_size())"),
    ],
    "gathered_bytes": [
        ("(2 if reshard else 1)", "(1.0 + reshard)"),
        ("return ", "return torch.tensor(1) * "),
    ],
    "round_block": [
        (
            None,
            "s = block.abs().max(); middles = levels.unfold(0, 2, 1).mean(1); "
            "return levels[torch.bucketize(block / s, middles)] * s",
        ),
        ("levels[codes] * scale", "(levels * scale)[codes].tolist()"),
        (
            None,
            "blocks = block.reshape(-1, 64); scales = blocks.abs().amax(-1, keepdim=True); "
            "return levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales",
        ),
    ],
    "dpo_loss": [
        ("-torch.nn.functional.logsigmoid(margin)", "torch.nn.functional.softplus(-margin)"),
        (".mean()", ".mean().item()"),
    ],
    "without_start": [(None, "return start + (shadow - start) / (1 - decay**steps)")],
    "packing_mask": [(None, "return torch.block_diag(*(torch.ones(n, n).tril() for n in lengths)) > 0")],
    "zero_step": [
        (
            "dist.reduce_scatter(mine, list(gradient.chunk(ranks)))",
            "dist.all_reduce(gradient); mine = gradient.chunk(ranks)[lk.rank()]",
        ),
    ],
    "whole_head": [("received.flatten(0, 1)", "torch.cat(list(received))")],
}
#: With words of the hint.
SLIPS = {
    "global_mean": [
        ("[values.sum(), len(values)]", "[values.mean(), 1]", "mean of the means"),
        (None, "return values.mean()", "its own mean"),
        (None, "return 4.0", "Expected: 2.7\n  Got:      4"),
    ],
    "merged_weight": [
        ("alpha / len(A) * ", "", "alpha / r"),
        ("B @ A", "A @ B", "only B @ A"),
        ("weight + ", "", "correction alone"),
    ],
    "average_gradients": [
        ("parameter.grad = torch.zeros_like(parameter)", "continue", "Send zeros"),
        ("parameter.grad /= lk.world_size()", "", "the sum"),
        (None, "pass", "still its own"),
        (
            None,
            "for p in parameters: g = 0 * p.data if p.grad is None else p.grad; dist.all_reduce(g); g /= 2",
            "store the average",
        ),
    ],
    "my_rows": [
        ("-(-len(weight) // lk.world_size())", "len(weight) // lk.world_size()", "rounded up"),
        (None, "return weight.chunk(lk.world_size())[lk.rank()]", "fewer pieces than ranks"),
        (None, "return weight.tensor_split(4)[lk.rank()]", "rounded up"),
    ],
    "my_examples": [
        (" // tensor", "", "per tensor group"),
        ("lk.rank() // tensor", "0", "every example once"),
        ("lk.rank() // tensor", "lk.rank() % (4 // tensor)", "need the same examples. You may"),
    ],
    "whole_norm": [
        ("    dist.all_reduce(squares)\n", "", "its own shards"),
        ("squares.sqrt()", "squares", "its square"),
    ],
    "update_average": [
        ("(1 - decay)", "decay", "keeps 90%"),
        (None, "shadow += 1 - decay", "whatever the live weights are"),
        ("shadow +=", "shadow = shadow +", "only renames"),
    ],
    "state_to_save": [
        ('"scheduler": scheduler, ', "", "schedule"),
        (_ALL, '"model": model', "averages, its place in the schedule and the EMA"),
        (_ALL, _STATES, "pass the object itself"),
        ('"ema": ema', '"ema": ema.state_dict()', "lost the EMA.\nGive each object"),
    ],
    "train_with_ema": [
        ("parameter.grad /= lk.world_size()", "", "factor of 2"),
        (
            _UPDATE_LAST,
            "        ema.update()\n        optimizer.step()\n        optimizer.zero_grad()",
            "after the optimizer",
        ),
        ("        ema.update()", "", "once a step"),
    ],
    "gathered_bytes": [
        ("micro_batches * ", "", "Each micro-batch"),
        ("if reshard else 1", "", "only if they"),
        ("micro_batches * (rest + ", "rest + micro_batches * (", "`rest` again"),
    ],
    "round_block": [
        ("levels[codes] * scale", "levels[codes]", "scale again"),
        ("block.abs().max()", "1", "Divide the block"),
        ("block.abs().max()", "block.max()", "may be negative"),
    ],
    "dpo_loss": [
        (".mean()", "", "their mean"),
        ("(margin)", "(-margin)", "A sign"),
        ("(margin).mean()", "(margin.mean())", "mean margin"),
        ("(chosen - chosen_before) - (rejected - rejected_before)", "chosen - rejected", "no reference"),
    ],
    "without_start": [(" / (1 - share)", "", "not to 1"), (" - share * start", "", "still in it")],
    "packing_mask": [
        ("==", ">=", "earlier examples"),
        (".tril()", "", "later tokens"),
        (".tril()", ".triu()", "transpose"),
        (".tril()", ".tril().float()", "hides nothing"),
    ],
    "zero_step": [
        ("mine / ranks", "mine", "the sum"),
        (
            "dist.all_gather(list(weight.chunk(ranks)), shard)",
            "weight.chunk(ranks)[lk.rank()].copy_(shard)",
            "All-gather",
        ),
        ("momentum.mul_(0.9).add_(mine / ranks)", "momentum = 0.9 * momentum + mine / ranks", "was lost"),
    ],
    "whole_head": [
        ("received.flatten", "x.flatten", "own tokens"),
        (".flatten(0, 1)", "", "first two dimensions"),
        ("received.flatten", "received.transpose(0, 1).flatten", "out of order"),
    ],
}
