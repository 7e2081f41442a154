"""Tokens a second and peak memory of a SmolLM2-135M fine-tune on GSM8K, beside TRL and PEFT.

It prints four tables, and `--only` chooses among them: trl, peft, fsdp2 and allocator.
"""

import statistics
from functools import partial

import contenders
import pandas as pd
import torch
import torch.distributed as dist
from contenders import ALLOCATOR, MODEL, RANKS, ours, peer, ratios, spread, train_with_trl

import lorakit as lk
from lorakit.compat.onednn import onednn_matmuls

BATCH = 8


def train_with_peft(folder, options, sharded, rows):
    import transformers
    from torch.distributed.fsdp import fully_shard

    tokenizer, device = transformers.AutoTokenizer.from_pretrained(MODEL), options.device
    model = contenders.with_peft(MODEL).to(device)
    if sharded:
        mesh = dist.device_mesh.init_device_mesh(device, (RANKS,))
        for block in [*model.get_base_model().model.layers, model]:
            fully_shard(block, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, pad = contenders.timed_optimizer(folder, trained), torch.nn.utils.rnn.pad_sequence
    for start in range(0, len(rows), BATCH):
        inputs, labels = [], []
        for row in rows[start + dist.get_rank() * BATCH // RANKS :][: BATCH // RANKS]:
            prompt, response = tokenizer([row["prompt"], row["completion"]])["input_ids"]
            inputs.append(torch.tensor([*prompt, *response, tokenizer.eos_token_id], device=device))
            labels.append(inputs[-1].clone().index_fill_(0, torch.arange(len(prompt), device=device), -100))
        mask = pad([torch.ones_like(row) for row in inputs], True)
        model(
            input_ids=pad(inputs, True), attention_mask=mask, labels=pad(labels, True, -100), use_cache=False
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def useful_work(rows):
    """These rows' tokens, and the matmul FLOPs that they need: none for padding or unlabelled logits."""
    import transformers

    tokenizer, config = (
        transformers.AutoTokenizer.from_pretrained(MODEL),
        transformers.AutoConfig.from_pretrained(MODEL),
    )
    tokens = total = 0
    for row in rows:
        prompt, response = map(len, tokenizer([row["prompt"], row["completion"]])["input_ids"])
        total += contenders.needed_flops(config, prompt + response + 1, response + 1)
        tokens += prompt + response + 1
    return tokens, total


def matmul_rates():
    """This rank's rate with torch's own kernels, and with those that lorakit's trainer chooses."""
    stock = contenders.matmul_rate()
    with onednn_matmuls(torch.nn.Linear(1024, 1024)):
        return stock, contenders.matmul_rate()


def main():
    options = contenders.arguments(__doc__)
    problems = pd.read_json(options.data / "gsm8k/train.jsonl", lines=True, nrows=options.steps * BATCH)
    data = lk.Data(problems, prompt="question", response="answer")
    rows = [{"prompt": each.question + "\n", "completion": each.answer} for each in problems.itertuples()]
    trl = partial(peer, train_with_trl, options, "SFT", MODEL, rows, BATCH)
    peft = partial(peer, train_with_peft, options)
    ddp, fsdp2 = (
        partial(ours, MODEL, data, lk.Layout(**{axis: RANKS}), options, batch_size=BATCH)
        for axis in ("replicate", "shard")
    )
    tables = {
        "trl": {"lorakit DDP": ddp, "lorakit DDP, without oneDNN": partial(ddp, onednn=False), "TRL": trl},
        "peft": {"lorakit DDP": ddp, "PEFT DDP": partial(peft, False, rows)},
        "fsdp2": {"lorakit FSDP2": fsdp2, "PEFT FSDP2": partial(peft, True, rows)},
        "allocator": {
            "lorakit DDP": ddp,
            "TRL, our allocator setting": partial(trl, environment=ALLOCATOR),
            "PEFT DDP, our allocator setting": partial(peft, False, rows, environment=ALLOCATOR),
        },
    }
    chosen, options.only = options.only or tables, None
    if unknown := set(chosen) - set(tables):
        raise SystemExit(f"There is no table {unknown.pop()!r}. The tables are {', '.join(tables)}.")
    for name in chosen:
        compare(tables[name], options, *useful_work(rows[BATCH:]))


def compare(runs, options, tokens, flops):
    """Print a table in which each row is compared with the first."""

    def rates_of_both_ranks():
        with lk.Ranks(RANKS, device=options.device) as ranks:
            return [sum(rates) for rates in zip(*ranks.run(matmul_rates), strict=True)]

    results = contenders.take_turns(runs | {"matmul": rates_of_both_ranks}, options)
    both_rates = list(zip(*results.pop("matmul"), strict=True))
    stock, chosen = (spread((rate / 1e9 for rate in rates), "{:.0f}") for rates in both_rates)
    print(f"\nThe two ranks' matmul rate is {stock} GFLOP/s in torch, and {chosen} in lorakit's trainer.\n")
    table, us = [], next(iter(results.values()))
    for name, rounds in results.items():
        shares = (
            statistics.median(flops / each.seconds / rate for each, rate in zip(rounds, rates, strict=True))
            for rates in both_rates
        )
        speed, memory = ("", "") if rounds is us else (ratios(rounds, us), ratios(us, rounds, "peak"))
        peak = statistics.median(each.peak for each in rounds) / 1e9
        rate = spread((tokens / each.seconds for each in rounds), "{:.0f}")
        table.append([name, rate, *map("{:.0%}".format, shares), speed, f"{peak:.2f} GB", memory])
    header = [
        "",
        "tokens a second",
        "of torch's matmul rate",
        "of lorakit's",
        "lorakit's speed",
        "peak memory",
        "lorakit's memory",
    ]
    contenders.print_table(header, table)


if __name__ == "__main__":
    main()
