"""lorakit's layouts and compiled blocks beside its own eager DDP, on SmolLM2-135M and GSM8K.

The differences are smaller than a machine's drift within a minute, so the trainers stay open side by side,
and take each step in turns. `--only fsdp2` or `--only compiled` prints one of the two tables.
"""

import tempfile
import time
from contextlib import ExitStack

import contenders
import pandas as pd
from contenders import MODEL, RANK, RANKS, spread

import lorakit as lk

BATCH = 8
#: These aren't timed. The heap grows in them, blocks are compiled, and the views sample each one.
WARM_UP_STEPS = 3
DDP, FSDP2 = lk.Layout(replicate=RANKS), lk.Layout(shard=RANKS)
TABLES = {
    "fsdp2": {
        "FSDP2": {"layout": FSDP2},
        "FSDP2, with reshard=False and replicated adapters": {
            "layout": lk.Layout(shard=RANKS, reshard=False, adapters="replicated")
        },
    },
    "compiled": {
        "DDP, compiled": {"layout": DDP, "compile": True},
        "FSDP2, compiled": {"layout": FSDP2, "compile": True},
    },
}


def step_seconds(experiments, problems, device):
    """A row for each step, and a column for each experiment."""
    with ExitStack() as stack:
        trainers = {}
        for name, experiment in experiments.items():
            ranks = stack.enter_context(lk.Ranks(RANKS, device=device))
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            trainers[name] = stack.enter_context(lk.Trainer(experiment, folder, ranks=ranks, quiet=True))
        seconds = {name: [] for name in trainers}
        for start in range(0, len(problems), BATCH):
            for name, trainer in trainers.items():
                began = time.perf_counter()
                trainer.step(problems[start : start + BATCH])
                seconds[name].append(time.perf_counter() - began)
    return pd.DataFrame(seconds)


def main():
    options = contenders.arguments(__doc__, steps=4)
    steps = WARM_UP_STEPS + options.rounds * options.steps
    problems = pd.read_json(options.data / "gsm8k/train.jsonl", lines=True, nrows=steps * BATCH)
    data = lk.Data(problems, prompt="question", response="answer")
    ddp = lk.Experiment(MODEL, data, layout=DDP, steps=steps, precision="fp32", lora=lk.LoRA(RANK))
    for table in options.only or TABLES:
        experiments = {"DDP": ddp} | {name: ddp.replace(**changes) for name, changes in TABLES[table].items()}
        seconds = step_seconds(experiments, problems, options.device)
        timed = seconds[WARM_UP_STEPS:].reset_index(drop=True)
        rounds = timed.groupby(timed.index // options.steps).mean()
        rows = [
            [name, f"{seconds[name][0]:.0f}", spread(own, "{:.2f}"), spread(rounds["DDP"] / own)]
            for name, own in rounds.items()
        ]
        contenders.print_table(["", "seconds for the first step", "for a later one", "of DDP's speed"], rows)


if __name__ == "__main__":
    main()
