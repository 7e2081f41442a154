"""SmolVLM-256M-Instruct beside TRL's SFTTrainer, with the same pictures and adapters on the language model.

Each row has one picture, which is one tile. The frozen vision tower costs both sides the same, so the ratio
follows the text's length: "gsm8k" has that dataset's questions and answers, and "captions" a few words.
"""

import json
import statistics
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path

import contenders
import numpy as np
import torch
from contenders import RANK, RANKS, ours, peer, ratios, spread
from PIL import Image

import lorakit as lk

MODEL, ONE_TILE, BATCH = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}, 4


def with_pictures(texts, folder):
    rows = []
    for number, (question, answer) in enumerate(texts):
        file = Path(folder, f"{number}.jpg")
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (384, 512, 3), np.uint8)).save(file)
        turns = [{"role": "user", "content": question}], [{"role": "assistant", "content": answer}]
        rows.append({"prompt": turns[0], "completion": turns[1], "image": str(file)})
    return rows


def train_with_trl(folder, options, rows):
    import datasets
    import peft
    import transformers

    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    adapters = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules=r".*text_model.*_proj")
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    processor = transformers.AutoProcessor.from_pretrained(MODEL, **ONE_TILE)
    model = peft.get_peft_model(base, adapters).train()
    contenders.run_trl(folder, options, "SFT", model, dataset, BATCH, processing_class=processor)


def main():
    options = contenders.arguments(__doc__)
    with (options.data / "gsm8k" / "train.jsonl").open() as lines:
        problems = list(map(json.loads, islice(lines, BATCH * options.steps)))
    texts = {
        "gsm8k": [(each["question"], each["answer"]) for each in problems],
        "captions": [("Describe it.", f"Picture number {at} is noise.") for at in range(len(problems))],
    }
    wanted, options.only, table = options.only or texts, None, []
    for name in wanted:
        with tempfile.TemporaryDirectory() as folder:
            rows = with_pictures(texts[name], folder)
            data = lk.Data(rows, prompt="prompt", response="completion")
            model, layout = lk.Pretrained(MODEL, processor_options=ONE_TILE), lk.Layout(replicate=RANKS)
            both = {
                "lorakit": partial(ours, model, data, layout, options, batch_size=BATCH),
                "TRL": partial(peer, train_with_trl, options, rows),
            }
            us, them = contenders.take_turns(both, options).values()
        step = spread((each.seconds / (options.steps - 1) for each in us), "{:.1f}")
        peak = f"{statistics.median(each.peak for each in us) / 1e9:.2f} GB"
        table.append([name, step, ratios(them, us), peak, ratios(us, them, "peak")])
    contenders.print_table(["", "seconds a step", "speed beside TRL", "peak memory", "beside TRL's"], table)


if __name__ == "__main__":
    main()
