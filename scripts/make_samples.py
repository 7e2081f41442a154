"""Write the sample files in data/: python scripts/make_samples.py [FOLDER]"""

import csv
import json
import sys
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import generated_text


def distinct(make: Callable[[], Any], count: int) -> list[Any]:
    found: dict[str, Any] = {}
    while len(found) < count:
        value = make()
        found[repr(value)] = value
    return list(found.values())


def write_jsonl(path: Path, rows: list[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def main(folder: Path) -> None:
    random = Random(1)
    # No date is in both files, so the test can't be passed from memory.
    dates = distinct(lambda: generated_text.some_date(random), 2200)
    rows = [{"prompt": generated_text.plan(random, date), "response": date.isoformat()} for date in dates]
    write_jsonl(folder / "task" / "train.jsonl", rows[:2000])
    write_jsonl(folder / "task" / "test.jsonl", rows[2000:])

    write_jsonl(folder / "word_problems.jsonl", distinct(lambda: generated_text.word_problem(random), 256))
    write_jsonl(folder / "chat.jsonl", distinct(lambda: {"messages": generated_text.chat(random)}, 128))

    requests = []
    for intent in generated_text.INTENTS:
        requests += distinct(lambda intent=intent: (generated_text.request(random, intent), intent), 60)
    random.shuffle(requests)
    with (folder / "intents.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows([("text", "label"), *requests])


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "data")
