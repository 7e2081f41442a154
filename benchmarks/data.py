"""CPU seconds and memory to prepare short rows, beside `datasets.map` as TRL's SFTTrainer calls it.

Each measurement has a process of its own and an empty cache, and pays for its imports beforehand.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import contenders
from contenders import MODEL, Result, ratios, spread

import lorakit as lk

KINDS = {
    "plain": (MODEL, {"text": "text"}),
    "instruction": (MODEL, {"prompt": "prompt", "response": "completion"}),
    "chat": (f"{MODEL}-Instruct", {"messages": "messages"}),
}


def write_rows(file, kind, count):
    originals = itertools.cycle(
        map(json.loads, (lk.bundled("task") / "train.jsonl").read_text().splitlines())
    )
    with file.open("w") as stream:
        for number, row in zip(range(count), originals, strict=False):
            prompt, response = f"{number:07}: {row['prompt']}", f"It is {row['response']}."
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
            forms = {
                "text": f"{prompt} {response}",
                "prompt": prompt,
                "completion": response,
                "messages": messages,
            }
            print(json.dumps({column: forms[column] for column in KINDS[kind][1].values()}), file=stream)


def with_lorakit(kind, folder):
    from lorakit.data.prepare import prepare

    os.environ["LORAKIT_CACHE"] = folder

    def encode(file):
        data = lk.Data(file, **KINDS[kind][1])
        return prepare(lk.Experiment(KINDS[kind][0], data), data)

    return encode


def with_trl(kind, folder):
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tokenizer = transformers.AutoTokenizer.from_pretrained(KINDS[kind][0])
    config = transformers.AutoConfig.from_pretrained(
        MODEL, num_hidden_layers=1, hidden_size=18, intermediate_size=8
    )
    model, settings = (
        transformers.AutoModelForCausalLM.from_config(config),
        trl.SFTConfig(folder, use_cpu=True, bf16=False),
    )

    def prepare(file):
        rows = datasets.Dataset.from_json(str(file), cache_dir=folder)
        trl.SFTTrainer(model, args=settings, train_dataset=rows, processing_class=tokenizer)

    return prepare


def measure(contender, kind, rows):
    with tempfile.TemporaryDirectory() as folder:
        prepare, few, many = contender(kind, folder), Path(folder, "few.jsonl"), Path(folder, "many.jsonl")
        write_rows(few, kind, 10)
        write_rows(many, kind, rows)
        prepare(few)
        idle, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
        prepare(many)
        return Result(
            time.process_time() - began, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - idle) * 1024
        )


def in_new_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="lorakit or TRL")
    parser.add_argument("--device", help="ignored: data is prepared on the CPU")
    options, table = parser.parse_args(), []
    for kind in KINDS:
        sides = {"lorakit": with_lorakit, "TRL": with_trl}
        runs = {name: partial(in_new_process, side, kind, options.rows) for name, side in sides.items()}
        us, *peers = contenders.take_turns(runs, options).values()
        seconds = spread((each.seconds * 1e6 / options.rows for each in us), "{:.0f}")
        table.append([kind, seconds, f"{us[0].peak / 1e6:.0f} MB", *(ratios(us, theirs) for theirs in peers)])
    contenders.print_table(["rows", "CPU seconds a million", "extra memory", "of TRL's time"], table)


if __name__ == "__main__":
    main()
