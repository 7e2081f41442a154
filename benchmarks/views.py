"""What recording costs, and how fast a long run opens and answers its controls.

python benchmarks/views.py [--steps 10] [--rounds 3] [--model NAME] [--device cpu] [--only-recording]
"""

import argparse
import json
import math
import shutil
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from contenders import spread

import lorakit as lk
from lorakit.recording.recorder import sampling_gap
from lorakit.storage.folder import RunFolder
from lorakit.views import page
from lorakit.views.widgets import LiveView

VIEWS = ("shards", "replay", "gradients", "drift", "timeline", "memory")
LONG_RUN = 100_000
ROWS, TOKENS = 2, 128  # Of each rank's batch.
FOLLOWED_RUN = """
import time, lorakit as lk
data = lk.Data(lk.bundled("task/train.jsonl"), prompt="prompt", response="response")
exp = lk.Experiment(lk.bundled("tiny-decoder"), data, layout=lk.Layout(shard=2), steps=400, ema=0.9)
clocks = []
lk.train(exp, device=DEVICE, callbacks=[lambda _: clocks.append((time.process_time(), time.monotonic()))])
"""


def time_loops(path, name, steps, rounds, length, loops):
    """Each round's seconds for each loop. `loops` gives `lk.record`'s options, or None for a plain loop."""
    import transformers

    with lk.empty_model():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    lk.inject(model, lk.LoRA(rank=16))
    lk.parallelize(model, lk.Layout(shard=2), precision="fp32")
    lk.load_weights(model, name)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), fused=True)
    ema = lk.EMA(model, 0.99)
    torch.manual_seed(lk.rank())

    def loop(count, options):
        recorder = partial(lk.record, path, model, optimizer, ema=ema, overwrite=True)
        with nullcontext(dict) if options is None else recorder(**options) as log:
            for _ in range(count):
                tokens = torch.randint(model.config.vocab_size, (ROWS, length), device=lk.device())
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
                loss.backward()
                lk.sync_gradients(model)
                lk.clip_gradients(model, max_norm=1.0)
                optimizer.step()
                optimizer.zero_grad()
                ema.update()
                log(loss=loss.item(), tokens=tokens.numel())

    loop(2, {})  # The heap grows in the first steps, which would count against one loop only.
    return [{kind: seconds(loop, steps, options) for kind, options in loops.items()} for _ in range(rounds)]


def seconds(action, *args, **kwargs):
    began = time.perf_counter()
    action(*args, **kwargs)
    return time.perf_counter() - began


def lengthen(short, path):
    """A folder as `short`'s model would leave it after a long run that took every sample it may."""
    long, sampled = RunFolder(path), [1]
    while sampled[-1] < LONG_RUN:
        sampled.append(min(LONG_RUN, sampled[-1] + sampling_gap(sampled[-1])))
    shutil.copytree(short.path, path, ignore=shutil.ignore_patterns("*.jsonl"))
    row = short.rows("metrics")[-1]
    long.log("metrics").append(row | {"step": n, "loss": 1 / math.log(n + 1)} for n in range(1, LONG_RUN + 1))
    long.log("shards").append(short.rows("shards"))
    for log in ("gradients", "values", "drift", "timeline", "memory", "replay"):
        row = short.rows(log)[-1]
        long.log(log).append(row | {"step": step} for step in sampled)
    return long


def opening_rows(folder):
    size = sum(file.stat().st_size for file in folder.records.iterdir())
    yield f"Records of {LONG_RUN:,} steps", f"{size / 1e6:.0f} MB", ""
    run = lk.Run(folder.path)
    yield "Open that run and read `metrics`", f"{seconds(lambda: lk.Run(folder.path).metrics):.2f} s", "2 s"
    for name in VIEWS:
        took = seconds(lambda name=name: getattr(run, name)().html())
        yield f"Open `{name}()` and draw it", f"{took:.2f} s", "2 s"
    for name in VIEWS:
        view = getattr(run, name)()
        live = LiveView()
        live.show(view)
        for control in page.kernel_controls(view):
            picks = [pick for pick in control.options if pick != control.default]
            took = [seconds(live.pick, {control.name: pick}) for pick in picks[:: max(1, len(picks) // 7)]]
            yield f"Redraw `{name}()` for another `{control.name}`", spread(took, "{:.2f} s"), "0.3 s"
        (html,) = page.switches([(view, {})], max_bytes=page.NOTEBOOK_BYTES)
        saved = len(json.dumps(page.static_output(html, view.picture())))
        yield f"`{name}()` in a saved notebook", f"{saved / 1e6:.2f} MB", "1 MB"


def dashboard_rows(device):
    """All the processor time of a real kernel while it follows a run that has new samples all along."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from real_kernel import Kernel

    with tempfile.TemporaryDirectory() as folder, Kernel(cwd=folder) as kernel:
        kernel.run(f"DEVICE = {device!r}\n{FOLLOWED_RUN}")
        share = kernel.value("(clocks[-1][0] - clocks[0][0]) / (clocks[-1][1] - clocks[0][1]) / 2")
    yield "The kernel's share of 2 cores, with the dashboard of the bundled model", f"{share:.1%}", "5%"


def recording_rows(time_on_ranks, steps):
    # The plain loop is in the middle, so that a machine whose speed drifts treats the other two alike.
    rounds = time_on_ranks(TOKENS, {"recorded": {}, "plain": None, "planned": {"steps": steps}})[0]
    step = f"A step of 2 x {ROWS} x {TOKENS} tokens on 2 FSDP2 ranks, not recorded"
    yield step, spread((each["plain"] / steps for each in rounds), "{:.2f} s"), ""
    for kind, what in (("recorded", f"{steps} recorded steps"), ("planned", "The same, with `steps=` given")):
        yield what, spread(each[kind] / each["plain"] for each in rounds), "1.03x"


def sampling_rows(time_on_ranks, steps):
    """A sample's cost doesn't depend on the batch, and stands out from the noise if the batch is tiny."""
    rounds = time_on_ranks(2, {"plain": None, "sampled": {"every": 1}})[0]
    added = ((each["sampled"] - each["plain"]) / steps for each in rounds)
    yield "What a sample for the views adds to its step", spread(added, "{:.2f} s"), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only-recording", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        short = RunFolder(Path(scratch, "short"))
        with lk.Ranks(2, device=options.device) as ranks:
            loops = partial(ranks.run, time_loops, short.path, options.model, options.steps, options.rounds)
            rows = [*recording_rows(loops, options.steps), *sampling_rows(loops, options.steps)]
        if not options.only_recording:
            rows += [*opening_rows(lengthen(short, Path(scratch, "long"))), *dashboard_rows(options.device)]
    print(f"| {options.model} | measured | limit |\n| --- | --- | --- |")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
