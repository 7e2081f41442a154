"""Tokens a second and peak memory of a SmolLM2-135M fine-tune, beside PEFT under DDP and FSDP2.

Every measurement gets new processes, and the contenders take turns. The peers are plain PyTorch
scripts, so they get none of lorakit's tuning.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import lorakit as lk

MODEL, RANK, BATCH, RANKS = "HuggingFaceTB/SmolLM2-135M", 16, 8, 2
WARM_UP = 1


def peak_bytes() -> int:
    if lk.device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def clock() -> float:
    if lk.device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def data(folder: Path) -> lk.Data:
    return lk.Data(folder / "gsm8k/train.jsonl", prompt="question", response="answer")


def peft_rank(rank: int, sharded: bool, rows: list, device: str, store: str, results: mp.SimpleQueue) -> None:
    import peft
    import transformers
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=RANKS)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    ).train()
    if sharded:
        mesh = dist.device_mesh.init_device_mesh(device, (RANKS,))
        for block in [*base.model.layers, model]:
            fully_shard(block, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=2e-4, weight_decay=0)
    steps = []
    for start in range(0, len(rows), BATCH):
        inputs, labels = [], []
        for question, answer in rows[start + rank * BATCH // RANKS :][: BATCH // RANKS]:
            prompt, response = tokenizer([question + "\n", answer])["input_ids"]
            inputs.append(torch.tensor([*prompt, *response, tokenizer.eos_token_id], device=device))
            labels.append(inputs[-1].clone().index_fill_(0, torch.arange(len(prompt), device=device), -100))
        pad = torch.nn.utils.rnn.pad_sequence
        began = clock()
        mask = pad([torch.ones_like(row) for row in inputs], True)
        model(
            input_ids=pad(inputs, True), attention_mask=mask, labels=pad(labels, True, -100), use_cache=False
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps.append((sum(map(len, inputs)), clock() - began))
    tokens, seconds = map(sum, zip(*steps[WARM_UP:], strict=True))
    results.put((tokens, seconds, peak_bytes()))
    dist.destroy_process_group()


def peer(sharded: bool, options: argparse.Namespace) -> dict[str, float]:
    rows = data(options.data).rows()[["question", "answer"]].values.tolist()[: options.steps * BATCH]
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(peft_rank, (sharded, rows, options.device, f"{folder}/store", results), nprocs=RANKS)
    tokens, seconds, peaks = zip(*(results.get() for _ in range(RANKS)), strict=True)
    return {"tokens": sum(tokens), "seconds": max(seconds), "peak": sum(peaks)}


def ours(layout: lk.Layout, options: argparse.Namespace, precision: str = "fp32") -> dict[str, float]:
    settings = {"steps": options.steps, "batch_size": BATCH, "shuffle": False, "precision": precision}
    experiment = lk.Experiment(MODEL, data(options.data), lora=lk.LoRA(rank=RANK), layout=layout, **settings)
    with lk.Ranks(layout.ranks, device=options.device) as ranks, tempfile.TemporaryDirectory() as folder:
        run = lk.train(experiment, folder, ranks=ranks)
        steps = run.metrics[WARM_UP:]
        peak = max(run.memory().data.query("kind == 'peak'").bytes.sum(), sum(ranks.run(peak_bytes)))
    return {"tokens": steps.tokens.sum(), "seconds": steps.seconds.sum(), "peak": peak}


def matmul_rate() -> float:
    """This rank's FLOP/s on a large square matmul, while the other rank does the same."""
    square, times = torch.randn(1536, 1536, device=lk.device()), []
    dist.barrier()
    for _ in range(12):
        began = clock()
        square @ square
        times.append(clock() - began)
    return 2 * 1536**3 / statistics.median(times)


def useful_flops(options: argparse.Namespace) -> float:
    """The matmul FLOPs that the timed steps need: no padding, and logits only where there is a label."""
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
    total = 0
    for row in data(options.data).rows()[WARM_UP * BATCH : options.steps * BATCH].itertuples():
        prompt, response = map(len, tokenizer([row.question + "\n", row.answer])["input_ids"])
        length = prompt + response + 1
        total += config.num_hidden_layers * length * (per_token + 6 * length * width)
        total += 4 * (response + 1) * width * config.vocab_size
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("LORAKIT_REAL_DATA", "../shared/data"))
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs="*", help="contenders to run; prints no ratios")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    contenders = {
        "lorakit DDP": lambda: ours(lk.Layout(replicate=RANKS), options),
        "PEFT DDP": lambda: peer(False, options),
        "lorakit FSDP2": lambda: ours(lk.Layout(shard=RANKS), options),
        "PEFT FSDP2": lambda: peer(True, options),
        "lorakit DDP bf16": lambda: ours(lk.Layout(replicate=RANKS), options, "bf16"),
        "lorakit 1 rank": lambda: ours(lk.Layout(), options),
    }
    rounds, rates = [], []
    for _ in range(options.rounds):
        rounds.append({name: contenders[name]() for name in options.only or contenders})
        rates.append(sum(lk.launch(matmul_rate, ranks=RANKS, device=options.device)))
    assert len({result["tokens"] for each in rounds for result in each.values()}) == 1, "the data differed"

    def median(name: str, key: str) -> float:
        return statistics.median(each[name][key] for each in rounds)

    def ratio(above: str, below: str, key: str) -> str:
        values = [each[above][key] / each[below][key] for each in rounds]
        return f"{statistics.median(values):.2f}x ({min(values):.2f} to {max(values):.2f})"

    flops, rate = useful_flops(options), statistics.median(rates)
    print(f"\nThe two ranks' matmul rate is {rate / 1e9:.0f} GFLOP/s.\n")
    print("| | tokens a second | share of that rate | peak memory, all ranks |\n| --- | --- | --- | --- |")
    for name in rounds[0]:
        seconds = median(name, "seconds")
        speed, share = median(name, "tokens") / seconds, flops / seconds / rate
        print(f"| {name} | {speed:.0f} | {share:.0%} | {median(name, 'peak') / 1e9:.2f} GB |")
    if not options.only:
        print()
        for layout in ("DDP", "FSDP2"):
            us, them = f"lorakit {layout}", f"PEFT {layout}"
            print(
                f"{layout}: speed {ratio(them, us, 'seconds')} and memory {ratio(us, them, 'peak')} of PEFT's"
            )
        print(f"bf16 takes {ratio('lorakit DDP bf16', 'lorakit DDP', 'seconds')} the time of fp32")
        print(f"2 ranks are {ratio('lorakit 1 rank', 'lorakit DDP', 'seconds')} as fast as 1")


if __name__ == "__main__":
    main()
