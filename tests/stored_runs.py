"""The experiments behind `fixtures/media-runs-format-1` and each release's `fixtures/text-runs-<commit>`.

To add a release, run this file with that release on the path: `python tests/stored_runs.py FOLDER NAME...`.
Existing fixtures are never made again.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import lorakit as lk

_CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
_QUESTIONS = [{"q": f"Count to {n % 7}.", "a": "one two three"[: 3 + n], "score": n / 7} for n in range(12)]
#: By name: the rows, and the columns that train. The questions repeat, and the documents are cut.
DATA = {
    "instruction": (_QUESTIONS, {"prompt": "q", "response": "a"}),
    "scores": (_QUESTIONS, {"text": "q", "score": "score"}),
    "documents": ([{"t": f"Day {n}. " * (n + 1)} for n in range(12)], {"text": "t", "max_length": 16}),
    "chat": ([{"messages": _CHAT, "system": "Be brief."}] * 8, {"messages": "messages"}),
    "multimodal": ([{"t": f"Day {n}."} for n in range(8)], {"text": "t"}),
}
#: By name: the source among the fixture's files, and the columns that train.
MEDIA = {
    "diffusion": ("pictures", {"image": "image", "caption": "caption", "resolution": 32}),
    "picture-classes": ("pictures", {"image": "image", "label": "label"}),
    "picture-chat": ("chats.jsonl", {"prompt": "q", "response": "a"}),
    "speech": ("clips", {"audio": "audio", "text": "text", "language": "french"}),
}


def media_experiment(name, fixtures):
    source, columns = MEDIA[name]
    shutil.copytree(fixtures / "files", "files")
    shutil.copytree(
        lk.bundled("tiny-diffusion") if name == "diffusion" else fixtures / f"{name}-base", "base"
    )
    data = lk.Data(f"files/{source}", eval=0.25, **columns)
    lora = lk.LoRA(rank=1, targets=["to_q" if name == "diffusion" else "q_proj"])
    samples = {"samples": 1, "sample_options": {"num_inference_steps": 2}} if name == "diffusion" else {}
    return lk.Experiment("base", data, lora=lora, steps=2, batch_size=2, lr=1e-2, **samples)


def experiment(name, fixtures):
    """It writes its base and its data into the working directory."""
    if name in MEDIA:
        return media_experiment(name, fixtures)
    rows, columns = DATA[name]
    Path("rows.json").write_text(json.dumps(rows))
    base = fixtures / "multimodal-base" if name == "multimodal" else lk.bundled("tiny-decoder")
    shutil.copytree(base, "base")
    lora = lk.LoRA(rank=1) if name == "multimodal" else lk.LoRA(rank=1, targets=["q_proj"])
    return lk.Experiment(
        "base", lk.Data("rows.json", eval=0.25, **columns), lora=lora, steps=2, batch_size=2, lr=1e-2
    )


if __name__ == "__main__":
    fixtures = Path(sys.argv[1]).absolute()
    for name in sys.argv[2:]:
        os.chdir(tempfile.mkdtemp())
        exp = experiment(name, fixtures)
        run = lk.train(exp, "run", device="cpu")
        shutil.copytree("run", fixtures / name, ignore=shutil.ignore_patterns(".lock"))
        expected = {"evaluation": run.evaluate()}
        expected["losses"] = lk.train(
            exp.replace(steps=4), "run", device="cpu", resume=True
        ).metrics.loss.tolist()
        (fixtures / f"{name}.json").write_text(json.dumps(expected))
