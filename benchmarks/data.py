"""Time and memory to prepare a file of many rows: python benchmarks/data.py [--rows 100000 1000000]

Each size runs in a process of its own, with an empty cache, on prompts and responses from the bundled task.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import pickle
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import lorakit as lk


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e6 if sys.platform == "darwin" else 1e6 / 1024
    )


def measure(rows: int, model_name: str) -> dict[str, str]:
    from lorakit.data.prepare import prepare

    with tempfile.TemporaryDirectory() as folder:
        os.environ["LORAKIT_CACHE"] = folder
        sample, file = lk.bundled("task") / "train.jsonl", Path(folder, "rows.jsonl")
        originals = itertools.cycle(map(json.loads, sample.read_text().splitlines()))
        with file.open("w") as stream:
            for number, row in zip(range(rows), originals, strict=False):
                print(json.dumps({**row, "prompt": f"{number:07}: {row['prompt']}"}), file=stream)

        def timed(source: Path):
            wall, cpu = time.perf_counter(), time.process_time()
            prepared = prepare(
                lk.Data(source, prompt="prompt", response="response"), model=lk.Pretrained(model_name)
            )
            return prepared, f"{time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} CPU)"

        timed(sample)  # pays for the imports and the tokenizer
        idle = peak_megabytes()
        prepared, first = timed(file)
        return {
            "rows": f"{rows:,}",
            "file": f"{file.stat().st_size / 1e6:.0f} MB",
            "tokens": f"{prepared.counts['train']['tokens']:,}",
            "first time": first,
            "extra peak memory": f"{peak_megabytes() - idle:.0f} MB",
            "again": timed(file)[1],
            "cache file": f"{prepared.train.store.path.stat().st_size / 1e6:.0f} MB",
            "sent to a rank": f"{len(pickle.dumps(prepared)) / 1e6:.1f} MB",
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", default=str(lk.bundled("tiny-decoder")), help="whose tokenizer to use")
    parser.add_argument("--device", help="ignored: data is prepared on the CPU")
    arguments = parser.parse_args()
    for index, rows in enumerate(arguments.rows):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(measure, rows, arguments.model).result()
        for cells in ([figures, ["---"] * len(figures)] if index == 0 else []) + [figures.values()]:
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
