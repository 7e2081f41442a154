"""Work that is done once or shared: a common system prompt, and answers on two ranks."""

import tempfile
import time

import contenders
import pandas as pd
from contenders import MODEL, RANKS, Result, ours, peer, train_with_trl

import lorakit as lk


def intents_as_chats(folder):
    table = pd.read_csv(folder / "banking77/train.csv").sample(frac=1, random_state=0)
    system = "Name the intent. It is one of: " + ", ".join(sorted(table.category.unique()))
    return [
        {
            "prompt": [{"role": "system", "content": system}, {"role": "user", "content": row.text}],
            "completion": [{"role": "assistant", "content": row.category}],
        }
        for row in table[:1000].itertuples()
    ]


def answering(layout, data, options):
    prompts = data.rows().question[:64].tolist()
    experiment = lk.Experiment(MODEL, data, layout=layout, precision="fp32")
    with (
        lk.Ranks(layout.ranks, device=options.device) as ranks,
        tempfile.TemporaryDirectory() as folder,
        lk.Trainer(experiment, folder, ranks=ranks, quiet=True) as trainer,
    ):
        trainer.generate(["a", "b"], max_new_tokens=1)
        began = time.perf_counter()
        trainer.generate(prompts, max_new_tokens=8)
        return Result(time.perf_counter() - began, 0)


def main():
    options, both = contenders.arguments(__doc__, steps=2), lk.Layout(replicate=RANKS)
    chats, chat_model = intents_as_chats(options.data), f"{MODEL}-Instruct"
    # The first step isn't timed, so it may as well be short.
    chats[:16] = [row | {"prompt": row["prompt"][1:]} for row in chats[:16]]
    problems = lk.Data(options.data / "gsm8k/test.jsonl", prompt="question", response="answer")
    chat_data = lk.Data(chats, prompt="prompt", response="completion")
    rows = {
        "chats": lambda: ours(chat_model, chat_data, both, options, batch_size=16),
        # Two rows at a time: eight take TRL more than 11 GB a rank.
        "chats in TRL": lambda: peer(train_with_trl, options, "SFT", chat_model, chats, 16, 4),
        "answers": lambda: answering(lk.Layout(shard=RANKS), problems, options),
        "answers in one rank": lambda: answering(lk.Layout(), problems, options),
    }
    contenders.print_against_peers(rows, options)


if __name__ == "__main__":
    main()
