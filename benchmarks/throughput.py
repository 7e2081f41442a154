"""Tokens a second and peak memory of a SmolLM2-135M fine-tune on GSM8K, beside TRL and PEFT."""

import statistics
from functools import partial

import contenders
import torch
import torch.distributed as dist
from contenders import ALLOCATOR, MODEL, RANK, RANKS, clock, ours, peer, ratios, spread, train_with_trl

import lorakit as lk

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


def matmul_rate():
    """This rank's FLOP/s on a large square matmul, while the other rank does the same."""
    square, times = torch.randn(1536, 1536, device=lk.device()), []
    dist.barrier()
    for _ in range(12):
        began = clock()
        square @ square
        times.append(clock() - began)
    return 2 * 1536**3 / statistics.median(times)


def useful_work(rows):
    """These rows' tokens, and the matmul FLOPs that they need: none for padding or unlabelled logits."""
    import transformers

    tokenizer, config = (
        transformers.AutoTokenizer.from_pretrained(MODEL),
        transformers.AutoConfig.from_pretrained(MODEL),
    )
    width, inner, shared = (
        config.hidden_size,
        config.intermediate_size,
        config.num_key_value_heads * config.head_dim,
    )
    shapes = [(width, width)] * 2 + [(width, shared)] * 2 + [(width, inner)] * 3
    # A frozen weight needs its forward and its input's gradient; an adapter its own gradient too.
    per_token = sum(4 * a * b + 6 * RANK * (a + b) for a, b in shapes)
    tokens = total = 0
    for row in rows:
        prompt, response = map(len, tokenizer([row["prompt"], row["completion"]])["input_ids"])
        length = prompt + response + 1
        total += config.num_hidden_layers * length * (per_token + 6 * length * width)
        total += 4 * (response + 1) * width * config.vocab_size
        tokens += length
    return tokens, total


def main():
    options = contenders.arguments(__doc__)
    data = lk.Data(options.data / "gsm8k/train.jsonl", prompt="question", response="answer")
    pairs = data.rows().values.tolist()[: options.steps * BATCH]
    rows = [{"prompt": question + "\n", "completion": answer} for question, answer in pairs]
    trl = partial(peer, train_with_trl, options, "SFT", MODEL, rows, BATCH)
    peft = partial(peer, train_with_peft, options)
    results = contenders.take_turns(
        {
            "lorakit DDP": lambda: ours(MODEL, data, lk.Layout(replicate=RANKS), options, batch_size=BATCH),
            "TRL": trl,
            "PEFT DDP": lambda: peft(False, rows),
            "lorakit FSDP2": lambda: ours(MODEL, data, lk.Layout(shard=RANKS), options, batch_size=BATCH),
            "PEFT FSDP2": lambda: peft(True, rows),
            "TRL, our allocator setting": lambda: trl(environment=ALLOCATOR),
            "PEFT DDP, our allocator setting": lambda: peft(False, rows, environment=ALLOCATOR),
            "matmul": lambda: sum(lk.launch(matmul_rate, ranks=RANKS, device=options.device)),
        },
        options,
    )
    rates, (tokens, flops) = results.pop("matmul"), useful_work(rows[BATCH:])
    print(f"\nThe two ranks' matmul rate is {spread((rate / 1e9 for rate in rates), '{:.0f}')} GFLOP/s.\n")
    table = []
    for name, rounds in results.items():
        us = results["lorakit FSDP2" if "FSDP2" in name else "lorakit DDP"]
        share = statistics.median(
            flops / each.seconds / rate for each, rate in zip(rounds, rates, strict=True)
        )
        speed, memory = ("", "") if rounds is us else (ratios(rounds, us), ratios(us, rounds, "peak"))
        peak = statistics.median(each.peak for each in rounds) / 1e9
        rate = spread((tokens / each.seconds for each in rounds), "{:.0f}")
        table.append([name, rate, f"{share:.0%}", speed, f"{peak:.2f} GB", memory])
    header = [
        "",
        "tokens a second",
        "of the matmul rate",
        "lorakit's speed",
        "peak memory",
        "lorakit's memory",
    ]
    contenders.print_table(header, table)


if __name__ == "__main__":
    main()
