"""`lorakit demo`: teach the bundled model a task that it can't do, on two FSDP2 ranks."""

from lorakit.api.run import Run
from lorakit.api.train import train
from lorakit.data.data import Data
from lorakit.engine.experiment import Experiment
from lorakit.files import StrPath, bundled
from lorakit.lora.config import LoRA
from lorakit.parallel.layout import Layout
from lorakit.storage.folder import RunFolder


def demo(out: StrPath | None = None) -> Run:
    experiment = Experiment(
        bundled("tiny-decoder"),
        Data(
            bundled("task/train.jsonl"), eval=bundled("task/test.jsonl"), prompt="prompt", response="response"
        ),
        lora=LoRA(rank=8, alpha=16),
        layout=Layout(shard=2),
        steps=100,
        batch_size=16,
        lr=5e-3,
        warmup=10,
        schedule="linear",
        ema=0.9,
        eval_every=25,
    )
    print("Teaching a tiny pretrained decoder to write dates as YYYY-MM-DD, on 2 FSDP2 ranks.", flush=True)
    run = train(experiment, out, device="cpu")

    held_out = Data(bundled("task/test.jsonl"), prompt="prompt", response="response").rows()
    results = {"task": "write the date as YYYY-MM-DD", "example": held_out.prompt[0]}
    matches = {}
    print(f"\n{held_out.prompt[0]}")
    for moment, weights in (("before", "base"), ("after", "live")):
        answers = run.generate(held_out.prompt, weights=weights, max_new_tokens=12, batch_size=len(held_out))
        results[f"answer {moment}"] = answers[0]
        matches[f"held-out exact match {moment}"] = f"{(held_out.response == answers).mean():.1%}"
        print(f"  {moment + ':':8}{answers[0]!r}")
    RunFolder(run.path).update_info(results=results | matches)
    print("", *(f"{name}: {share}" for name, share in matches.items()), sep="\n")
    print(f"adapter: {run.export(run.path / 'adapter')}")
    print(f"report:  {run.report(run.path / 'report.html')}")
    return run
