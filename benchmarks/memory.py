"""What a step keeps and costs: 4-bit bases, activations, long rows, logits, and a trainer's call."""

import statistics
import tempfile
import time
from pathlib import Path

import contenders
import torch
import transformers
from contenders import MODEL, RANKS, ours, ratios, spread

import lorakit as lk

TOKENS, LONG_ROW = 2048, 32_000


def four_bits(options):
    data = lk.Data(options.data / "gsm8k/train.jsonl", prompt="question", response="answer")
    layout, bases = lk.Layout(shard=RANKS), {"dense": MODEL, "nf4": lk.Pretrained(MODEL, quantize="nf4")}
    runs = {name: lambda base=base: ours(base, data, layout, options) for name, base in bases.items()}
    results = contenders.take_turns(runs, options)
    yield "a 4-bit step's time, of the dense one's", ratios(results["nf4"], results["dense"])
    held, gathered = {}, {}
    for name, base in bases.items():
        with tempfile.TemporaryDirectory() as folder:
            short = lk.Data([{"text": "a"}] * 2, text="text")
            run = lk.train(
                lk.Experiment(base, short, layout=layout, precision="bf16"),
                folder,
                device=options.device,
                quiet=True,
            )
            layers = [p for n, p in run.model(device="cpu").named_parameters() if "proj.weight" in n]
            held[name] = sum(tensor.nbytes for tensor in layers)
            spans = run.timeline().data.query("kind == 'all-gather'")
            gathered[name] = spans.bytes.median()
    yield "its quantised layers' bytes, of their bf16 bytes", f"{held['nf4'] / held['dense']:.3f}x"
    yield "a gathered block's bytes, adapters and norms too", f"{gathered['nf4'] / gathered['dense']:.3f}x"


def resized(folder, **changes):
    config = transformers.AutoConfig.from_pretrained(MODEL, dtype=torch.float32, **changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return lk.Pretrained(folder, tokenizer=MODEL), config


def activations(options):
    data, kept = lk.Data([{"q": 0, "a": "one two " * 128}], prompt="q", response="a", max_length=256), {}
    for blocks in (2, 3):
        with tempfile.TemporaryDirectory() as folder:
            base, config = resized(folder, num_hidden_layers=blocks)
            experiment = lk.Experiment(base, data, lora=lk.LoRA(contenders.RANK), precision="fp32")
            run = lk.train(experiment, Path(folder, "run"), device=options.device, quiet=True)
            kept[blocks] = run.memory().data.query("kind == 'activations'").bytes.sum()
    yield (
        "vectors kept for backward, a token and block",
        f"{(kept[3] - kept[2]) / (256 * config.hidden_size * 4):.1f}",
    )


def long_row(options):
    """Eight blocks with Llama 3's proportions, so narrow that the pretend GPU needs a minute for a step."""
    if options.device != "cuda":
        return
    sizes = {"hidden_size": 32, "intermediate_size": 112, "head_dim": 32, "num_hidden_layers": 8}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": LONG_ROW}
    config = transformers.AutoConfig.from_pretrained(lk.bundled("tiny-decoder"), **sizes)
    data = lk.Data([{"q": "1", "a": "1 2 " * LONG_ROW}], prompt="q", response="a", max_length=LONG_ROW)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        base = lk.Pretrained(folder, tokenizer=lk.bundled("tiny-decoder"))
        for option in ("recompute", "offload_activations"):
            layout, lora = lk.Layout(**{"recompute": True, option: True}), lk.LoRA(1)
            experiment = lk.Experiment(base, data, lora=lora, layout=layout, precision="fp32", steps=1)
            run = lk.train(experiment, Path(folder, option), device="cuda", quiet=True)
            held = run.memory().data.groupby("kind").bytes.max()
            peak = held["peak"] - held.drop(["peak", "activations"]).sum()
            plan = lk.plan(base, lora, layout, length=LONG_ROW, precision="fp32").data
            planned = plan.query("place == 'gpu' and kind in ('activations', 'scratch')").bytes.sum()
            yield (
                f"a row of {run.metrics.tokens[0]:,} tokens with `{option}`: the GPU's peak beyond the state",
                f"{peak / 1e6:.1f} MB, planned as {planned / 1e6:.1f} MB",
            )


def vocabulary(options):
    rows = [{"q": n, "a": "one two " * TOKENS} for n in range(4)]
    data = lk.Data(rows, prompt="q", response="a", max_length=TOKENS // 4)
    peaks, sizes = [], (49152 // 2, 49152 * 5)
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            base, config = resized(folder, num_hidden_layers=2, vocab_size=size)
            peaks.append(ours(base, data, lk.Layout(), options, batch_size=4, steps=1).peak)
    embedding, logits = (sizes[1] - sizes[0]) * config.hidden_size * 4, TOKENS * sizes[1] * 4
    beyond = peaks[1] - peaks[0] - embedding
    yield (
        "ten times the vocabulary: the peak's growth beyond the embedding's",
        f"{beyond / logits:.1%} of the logits",
    )


def trainer_call(options):
    data = lk.Data(lk.bundled("task/train.jsonl"), prompt="prompt", response="response")
    experiment = lk.Experiment(lk.bundled("tiny-decoder"), data, layout=lk.Layout(shard=RANKS), steps=10**4)
    steps, calls = [], []
    with (
        tempfile.TemporaryDirectory() as folder,
        lk.Trainer(experiment, folder, device=options.device, quiet=True) as trainer,
    ):
        trainer.train(100)
        for _ in range(options.rounds):
            steps.append(seconds_of(lambda: trainer.train(30)) / 30)
            calls.append(statistics.mean(seconds_of(lambda: trainer.train(1)) for _ in range(30)))
    yield "a step of the bundled model", spread((1000 * step for step in steps), "{:.0f} ms")
    yield (
        "trainer.train(1), in such steps",
        spread(call / step for call, step in zip(calls, steps, strict=True)),
    )


def seconds_of(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


if __name__ == "__main__":
    options = contenders.arguments(__doc__)
    parts, options.only = options.only, None
    measures = [
        each
        for each in (four_bits, activations, long_row, vocabulary, trainer_call)
        if not parts or each.__name__ in parts
    ]
    contenders.print_table(["what", "measured"], [row for measure in measures for row in measure(options)])
