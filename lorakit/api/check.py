"""`lorakit demo` and `lorakit check`, which try lorakit on this machine with the bundled model."""

import contextlib
import io
import platform
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from lorakit.api.train import train
from lorakit.api.verify import verify
from lorakit.data.data import Data
from lorakit.engine.experiment import Experiment
from lorakit.errors import LorakitError
from lorakit.files import StrPath, bundled
from lorakit.kernels.attention import varlen_obstacle
from lorakit.lora.config import LoRA
from lorakit.models.four_bit import bitsandbytes_obstacle
from lorakit.models.pretrained import Pretrained
from lorakit.parallel import process
from lorakit.parallel.layout import Layout
from lorakit.ranks.pool import warm_ranks
from lorakit.storage.folder import RunFolder

_PACKAGES = ("lorakit", "torch", "transformers", "safetensors", "numpy", "bitsandbytes", "peft")
_DATES = Data(bundled("task/test.jsonl"), prompt="prompt", response="response")
#: Its name, and a function that returns a remark or raises.
Trial = tuple[str, Callable[[], str]]


def demo(out: StrPath | None = None) -> None:
    """Teach the bundled model a task that it can't do, on two FSDP2 ranks."""
    experiment = Experiment(
        bundled("tiny-decoder"),
        replace(_DATES, train=bundled("task/train.jsonl"), eval=_DATES.train),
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

    held_out = _DATES.rows()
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


def check_machine(device: str = "auto") -> bool:
    """Try the devices, and print a Markdown table a row at a time. Returns whether all of it worked."""
    device = process.choose_device(device, 1)
    available = torch.cuda.device_count() if device == "cuda" else 2
    print("| check | result | seconds | remark |\n| --- | --- | --- | --- |", flush=True)
    failures = 0
    with tempfile.TemporaryDirectory(prefix="lorakit-check-") as folder:
        for name, trial in _trials(device, available, Path(folder)):
            began = time.monotonic()
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    result, remark = "ok", trial()
            except Exception as error:
                failures += 1
                result, remark = "FAILED", f"{type(error).__name__}: {error}"
            remark = " ".join(remark.replace("|", "/").split())[:400]
            print(f"| {name} | {result} | {time.monotonic() - began:.1f} | {remark} |", flush=True)
    print(f"\n{failures} failed. Paste this table into a bug report." if failures else "\nAll of it works.")
    return not failures


def _trials(device: str, available: int, folder: Path) -> Iterator[Trial]:
    lora, pair = LoRA(rank=4, dropout=0.1), min(available, 2)
    base = Experiment(bundled("tiny-decoder"), _DATES, lora=lora, steps=2, batch_size=4, precision="fp32")
    sharded = base.replace(layout=Layout(shard=pair))
    yield "versions", _versions
    yield "devices", lambda: "; ".join(dict.fromkeys(warm_ranks(pair, device).run(_describe_device)))
    for name, layout in _layouts(available, device).items():
        yield f"{name}, fp32", partial(_as_one_process, base.replace(layout=layout), device)
    for precision in ("bf16", "bf16-mixed", "fp16"):
        name = f"{'FSDP2' if pair > 1 else 'one rank'}, {precision}"
        yield name, partial(_as_one_process, sharded.replace(precision=precision), device)
    if available == 1:
        yield "FSDP2 over NCCL, one rank", lambda: warm_ranks(1, device).run(_shard_over_one_rank)[0]
    yield "4 bits", partial(_four_bits, sharded, device, pair)
    yield "fast attention", lambda: warm_ranks(pair, device).run(_fast_attention)[0]
    yield "resume", partial(_resume, sharded, device, folder)
    yield "hang", partial(_hang, device if available > 1 else "cpu")


def _layouts(available: int, device: str) -> dict[str, Layout]:
    layouts = {
        "one rank, recomputed": Layout(recompute=True),
        "DDP": Layout(replicate=2),
        "FSDP2": Layout(shard=2),
        "tensor parallel": Layout(tensor=2),
        "HSDP": Layout(replicate=2, shard=2),
        "FSDP2 with tensor parallel": Layout(shard=2, tensor=2),
    }
    if device == "cuda":
        layouts["offload"] = Layout(
            shard=min(available, 2), cpu_offload=True, recompute=True, offload_activations=True
        )
    return {name: layout for name, layout in layouts.items() if (layout.ranks or 1) <= available}


def _versions() -> str:
    found = {"python": platform.python_version(), "system": platform.platform()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _describe_device() -> str:
    if process.device().type == "cpu":
        return f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}, over gloo"
    name, memory = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[1]
    return (
        f"{torch.cuda.device_count()} x {name}, {memory / 1e9:.0f} GB, CUDA {torch.version.cuda}, over NCCL"
    )


def _as_one_process(experiment: Experiment, device: str) -> str:
    parity = verify(experiment, steps=2, device=device)
    if found := parity.first_mismatch:
        raise LorakitError(f"step {found.step}, {found.subject}: {found.cause}")
    return f"equals one process; the largest relative error is {parity.data.error.max():.1e}"


def _shard_over_one_rank() -> str:
    from torch.distributed.fsdp import fully_shard

    gradients = []
    for wrap in (lambda layer: layer, fully_shard):
        torch.manual_seed(0)
        layer = torch.nn.Linear(8, 8).to(process.device())
        wrap(layer)
        layer(torch.ones(2, 8, device=process.device())).square().sum().backward()
        gradients.append(layer.weight.grad)
    dist.all_reduce(gradients[0])  # FSDP2 may skip its collectives on one rank.
    torch.testing.assert_close(gradients[1].full_tensor(), gradients[0])  # type: ignore[union-attr]
    return "equals the plain layer"


def _four_bits(experiment: Experiment, device: str, ranks: int) -> str:
    remark = _as_one_process(
        experiment.replace(model=Pretrained(bundled("tiny-decoder"), quantize="nf4")), device
    )
    return f"{remark}; decoded by {warm_ranks(ranks, device).run(_decoder)[0]}"


def _decoder() -> str:
    obstacle = bitsandbytes_obstacle("nf4", torch.bfloat16, process.device())
    return f"a table, not by bitsandbytes: {obstacle}" if obstacle else "bitsandbytes"


def _fast_attention() -> str:
    if process.device().type == "cpu":
        return "a CPU has none, and uses SDPA"
    with warnings.catch_warnings(action="error"):  # It warns if it runs and is wrong.
        obstacle = varlen_obstacle.__wrapped__(process.device(), torch.bfloat16, 8, 2, 64, 64)
    return f"SDPA is used, not varlen_attn: {obstacle}" if obstacle else "varlen_attn equals SDPA"


def _resume(experiment: Experiment, device: str, folder: Path) -> str:
    run = partial(train, device=device, quiet=True)
    whole = run(experiment.replace(steps=3), folder / "whole")
    run(experiment.replace(steps=1), folder / "cut")
    resumed = run(experiment.replace(steps=3), folder / "cut", resume=True)
    expected, found = whole.adapter(), resumed.adapter()
    if all(torch.equal(found[name], value) for name, value in expected.items()):
        return "equals the unbroken run bit for bit"
    torch.testing.assert_close(found, expected, rtol=0, atol=experiment.lr / 10 if device == "cuda" else 0)
    return "equals the unbroken run but for rounding, as some GPU kernels add in no fixed order"


def _leave_rank_0_waiting() -> None:
    if process.rank() == 0:
        dist.all_reduce(waited_for := torch.ones(1, device=process.device()))
        waited_for.item()
    time.sleep(600)


def _hang(device: str) -> str:
    ranks = warm_ranks(2, device)
    job, deadline = ranks.submit(_leave_rank_0_waiting), time.monotonic() + 30
    try:
        while "all_reduce" not in (where := ranks.where()).replace("-", "_"):
            if job.wait(0.2) or time.monotonic() > deadline:
                raise LorakitError(f"the waiting rank wasn't found: {where}")
    finally:
        job.cancel()
    if ranks.run(process.rank) != [0, 1]:
        raise LorakitError("the ranks didn't come back.")
    return f"found and ended, and the {device} ranks came back"
