"""Training runs of lorakit, PEFT and TRL, each on new processes and all timed in the same way.

A hook on the optimizer notes when each step ends, so the time between two notes is all of a step, its batch
and its logging too. The first step is left out. The peers get none of lorakit's tuning unless a row says so.
"""

import argparse
import json
import os
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import lorakit as lk

MODEL, RANK, RANKS = "HuggingFaceTB/SmolLM2-135M", 16, 2
#: What lorakit's ranks set for themselves: glibc keeps freed memory.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


class Result(NamedTuple):
    #: Of the timed steps, and of all ranks together.
    seconds: float
    peak: int


def arguments(description, *, steps=3):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, default=os.environ.get("LORAKIT_REAL_DATA", "../shared/data"))
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="the rows to measure")
    os.environ["OMP_NUM_THREADS"] = "1"
    return parser.parse_args()


def clock():
    if lk.device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_bytes():
    if lk.device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def matmul_rate(size=1536, dtype=torch.float32):
    """This rank's FLOP/s on a large square matmul, while the other ranks do the same."""
    square, times = torch.randn(size, size, device=lk.device(), dtype=dtype), []
    dist.barrier()
    for _ in range(12):
        began = clock()
        square @ square.T
        times.append(clock() - began)
    return 2 * size**3 / statistics.median(times)


def needed_flops(config, length, labelled):
    """The matmul FLOPs of training a Llama's adapters on one row, with logits only where it has labels."""
    width, shared = config.hidden_size, config.num_key_value_heads * config.head_dim
    shapes = [(width, width)] * 2 + [(width, shared)] * 2 + [(width, config.intermediate_size)] * 3
    # A frozen weight needs its forward and its input's gradient; an adapter its own gradient too.
    per_token = sum(4 * a * b + 6 * RANK * (a + b) for a, b in shapes) + 6 * length * width
    return config.num_hidden_layers * length * per_token + 4 * labelled * width * config.vocab_size


def note_time(folder):
    with Path(folder, f"steps-{dist.get_rank()}").open("a") as stream:
        print(json.dumps([clock(), peak_bytes()]), file=stream)


def timed_optimizer(folder, parameters):
    optimizer = torch.optim.AdamW(parameters, lr=2e-4, weight_decay=0, fused=True)
    optimizer.register_step_post_hook(lambda *_: note_time(folder))
    return optimizer


def result_in(folder):
    notes = [list(map(json.loads, file.read_text().splitlines())) for file in Path(folder).glob("steps-*")]
    return Result(max(own[-1][0] - own[0][0] for own in notes), sum(max(p for _, p in own) for own in notes))


def ours(model, data, layout, options, *, onednn=True, **settings):
    def optimizer(parameters):  # A rank calls it before the first step, and restores the flag after the run.
        torch.backends.mkldnn.enabled = onednn
        return timed_optimizer(folder, parameters)

    with lk.Ranks(layout.ranks, device=options.device) as ranks, tempfile.TemporaryDirectory() as folder:
        settings = {
            "steps": options.steps,
            "shuffle": False,
            "precision": "fp32",
            "lora": lk.LoRA(RANK),
        } | settings
        experiment = lk.Experiment(model, data, layout=layout, optimizer=optimizer, **settings)
        lk.train(experiment, Path(folder, "run"), ranks=ranks, quiet=True)
        return result_in(folder)


def peer(train, options, *args, environment=()):
    """`train(folder, options, *args)` on new processes that have a group, as under torchrun."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    # Forking saves the imports. But glibc reads its settings when a process starts, and CUDA can't be forked.
    method = "spawn" if environment or options.device == "cuda" else "forkserver"
    mp.set_forkserver_preload(["peft", "transformers.models.llama.modeling_llama"])
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, environment):
        mp.start_processes(_peer_rank, (address, train, folder, options, args), RANKS, start_method=method)
        return result_in(folder)


def _peer_rank(rank, address, train, folder, options, args):
    os.environ.update(
        address, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS)
    )
    torch.set_num_threads(1)
    if options.device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    train(folder, options, *args)
    dist.destroy_process_group()


def with_peft(name):
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    ).train()


def trl_settings(options):
    """Recomputation is off, which is faster."""
    return {
        "max_steps": options.steps,
        "activation_checkpointing": False,
        "ddp_find_unused_parameters": False,
        "use_cpu": options.device == "cpu",
        "bf16": False,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def train_with_trl(folder, options, kind, name, rows, batch_size, micro_batches=1):
    """`kind` is "SFT" or "DPO". Packing would need flash attention."""
    import datasets

    dataset = datasets.Dataset.from_list(rows[: options.steps * batch_size])
    run_trl(folder, options, kind, with_peft(name), dataset, batch_size, micro_batches)


def run_trl(folder, options, kind, model, dataset, batch_size, micro_batches=1, **more):
    import datasets
    import trl

    datasets.disable_progress_bars()
    settings = getattr(trl, f"{kind}Config")(
        folder,
        per_device_train_batch_size=batch_size // RANKS // micro_batches,
        gradient_accumulation_steps=micro_batches,
        train_sampling_strategy="sequential",
        max_length=None,
        **trl_settings(options),
    )
    optimizer = timed_optimizer(
        folder, [parameter for parameter in model.parameters() if parameter.requires_grad]
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=settings, train_dataset=dataset, optimizers=(optimizer, None), **more
    )
    trainer.log = lambda *_, **__: None
    trainer.train()


def take_turns(contenders, options):
    """Each contender's result in each round."""
    results = {name: [] for name in contenders if not options.only or name in options.only}
    for _ in range(options.rounds):
        for name, rounds in results.items():
            rounds.append(contenders[name]())
            print(f"{name}: {rounds[-1]}", file=sys.stderr)
    return results


def spread(values, form="{:.2f}x"):
    """The median, and the least and the most."""
    values = list(values)
    return "{} ({} to {})".format(*(form.format(pick(values)) for pick in (statistics.median, min, max)))


def ratios(above, below, field="seconds"):
    return spread(getattr(a, field) / getattr(b, field) for a, b in zip(above, below, strict=True))


def print_table(header, rows):
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)


def print_against_peers(rows, options):
    """A row named "work in peer" is compared with the one named "work". `--only work` measures both."""
    chosen = {name: row for name, row in rows.items() if name.partition(" in ")[0] in (options.only or rows)}
    results, table = take_turns(chosen, argparse.Namespace(**vars(options) | {"only": None})), []
    for name, theirs in results.items():
        work, _, other = name.partition(" in ")
        if other:
            seconds = (spread((each.seconds for each in side), "{:.1f}") for side in (results[work], theirs))
            table.append([work, other, *seconds, ratios(theirs, results[work])])
    print_table(["work", "against", "seconds", "its seconds", "lorakit's speed"], table)
