"""How soon a second run starts, what loading and AdamW cost, and how a run grows with its size."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import torch
from contenders import Result, print_table, ratios, take_turns
from safetensors.torch import save_file
from torch import nn

import lorakit as lk
from lorakit.compat.optimizers import step_on_local_shards

TWO_RUNS = """
import sys, tempfile, time, lorakit as lk
data = lk.Data(lk.bundled("word_problems.jsonl"), prompt="question", response="answer")
exp = lk.Experiment("HuggingFaceTB/SmolLM2-135M", data, layout=lk.Layout(shard=2), steps=2, batch_size=2)
for _ in range(2):
    with tempfile.TemporaryDirectory() as folder:
        began, ended = time.perf_counter(), []
        note_time = lambda row: ended.append(time.perf_counter())
        run = lk.train(exp, folder, device=sys.argv[1], callbacks=[note_time])
        print(ended[0] - began - run.metrics.seconds[0], ended[0] - began)
"""
WIDTH, LAYERS = 4096, 30  # 2.0 GB in fp32


def memory(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def second_run(device: str, rounds: int) -> None:
    times = []
    for _ in range(rounds):
        printed = subprocess.check_output([sys.executable, "-c", TWO_RUNS, device], stderr=subprocess.DEVNULL)
        times.append([float(word) for word in printed.split()])
    first, first_end, second, second_end = map(statistics.median, zip(*times, strict=True))
    print(
        f"To the start of the first step: {first:.1f} s, then {second:.1f} s: {first / second:.1f}x sooner."
    )
    print(f"To its end: {first_end:.1f} s, then {second_end:.1f} s: {first_end / second_end:.1f}x sooner.")


def load_large(file: Path) -> tuple[int, int]:
    with lk.empty_model():
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    lk.inject(model, lk.LoRA())
    idle = memory("VmRSS")
    lk.parallelize(model, lk.Layout(shard=2))
    lk.load_weights(model, file)
    return idle, memory("VmHWM") + (torch.cuda.max_memory_allocated() if lk.device().type == "cuda" else 0)


def loading(device: str, rounds: int) -> None:
    tensor = 4 * WIDTH**2
    with tempfile.TemporaryDirectory() as folder, lk.Ranks(2, device=device) as ranks:
        file = Path(folder, "model.safetensors")
        save_file({f"{layer}.weight": torch.ones(WIDTH, WIDTH) for layer in range(LAYERS)}, file)
        above_idle = max(peak - idle for idle, peak in ranks.run(load_large, file))
    budget = tensor * LAYERS // 2 + tensor
    print(
        f"Loading {tensor * LAYERS / 1e9:.1f} GB takes a rank {above_idle / 1e9:.3f} GB above idle: "
        f"{above_idle / budget:.2f}x its shard plus the largest tensor."
    )


def time_adamw(layout: lk.Layout, on_shards: bool, rounds: int) -> float:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(lk.bundled("tiny-decoder"))
    lk.inject(model, lk.LoRA())
    lk.parallelize(model, layout)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), fused=True)
    if on_shards:
        step_on_local_shards(optimizer)
    model(torch.tensor([[5]])).logits.sum().backward()
    return min(timeit.repeat(optimizer.step, number=20, repeat=5 * rounds)) / 20


def adamw(device: str, rounds: int) -> None:
    cases = {
        "plain tensors": (lk.Layout(replicate=2), False),
        "DTensors": (lk.Layout(shard=2), False),
        "their local shards, as the trainer takes it": (lk.Layout(shard=2), True),
    }
    with lk.Ranks(2, device=device) as ranks:
        rows = [
            [name, f"{ranks.run(time_adamw, *case, rounds)[0] * 1e3:.2f} ms"] for name, case in cases.items()
        ]
    print_table(["a step of AdamW for the bundled model, on", "the host's time"], rows)


def growth(device: str, rounds: int) -> None:
    import transformers

    rows = (
        lk.Data(lk.bundled("task/train.jsonl"), prompt="prompt", response="response")
        .rows()
        .to_dict("records")
    )

    def measure(steps: int = 30, copies: int = 1, layers: int = 3) -> Result:
        config = transformers.AutoConfig.from_pretrained(lk.bundled("tiny-decoder"), num_hidden_layers=layers)
        data = lk.Data(rows * copies, prompt="prompt", response="response")
        with tempfile.TemporaryDirectory() as folder, lk.Ranks(2, device=device) as ranks:
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(Path(folder, "model"))
            model = lk.Pretrained(Path(folder, "model"), tokenizer=lk.bundled("tiny-decoder"))
            experiment = lk.Experiment(model, data, layout=lk.Layout(shard=2), steps=steps)
            run = lk.train(experiment, Path(folder, "run"), ranks=ranks, quiet=True)
            return Result(run.metrics.seconds.median(), run.memory().data.query("kind == 'peak'").bytes.max())

    sizes = {"base": {}, "steps": {"steps": 300}, "rows": {"copies": 10}, "layers": {"layers": 30}}
    runs = {name: partial(measure, **size) for name, size in sizes.items()}
    results = take_turns(runs, argparse.Namespace(only=None, rounds=rounds))
    base = results.pop("base")
    seconds, peak = map(statistics.median, zip(*base, strict=True))
    print_table(
        ["ten times the", f"step time ({seconds * 1e3:.0f} ms)", f"a rank's peak ({peak / 1e6:.0f} MB)"],
        [[name, ratios(grown, base), ratios(grown, base, "peak")] for name, grown in results.items()],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="the functions to run")
    options = parser.parse_args()
    for measure in (second_run, loading, adamw, growth):
        if not options.only or measure.__name__ in options.only:
            measure(options.device, options.rounds)
