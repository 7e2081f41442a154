"""How soon a cell answers, beside other launchers. Prints a Markdown table.

    python benchmarks/launch.py [--device cuda] [--rounds 5]

Every launcher runs the same FSDP2 step of a tiny model on 2 ranks of one thread each. A round measures each
contender in turn. A cell is timed by the client, from sending it until the kernel is idle.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import contenders
from real_kernel import Kernel

WARM_CELLS_PER_ROUND = 5

STEP = """
import os, time, torch, torch.distributed as dist

def step(*_):
    from torch.distributed.fsdp import fully_shard
    if DEVICE == "cuda":
        torch.cuda.set_device(dist.get_rank())
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh()).to(DEVICE)
    fully_shard(model, mesh=dist.init_device_mesh(DEVICE, (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(4, 32, device=DEVICE)).sum().backward()
    optimizer.step()

def step_in_new_group(**rendezvous):
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", **rendezvous)
    step()
    dist.destroy_process_group()

def timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
"""

LORAKIT = """
def cell():
    import lorakit as lk
    lk.launch(step, ranks=2, device=DEVICE)

def crash_then_cell():
    import lorakit as lk
    try:
        lk.launch(lambda: os._exit(1), ranks=2, device=DEVICE)
    except lk.RankError:
        return cell()
    raise AssertionError("no crash")
"""

# The peers fork the kernel, so it imports what the step needs: otherwise each of their cells would.
PRELOAD = "import torch.distributed.fsdp, torch.distributed.tensor, torch._dynamo\n"
PEERS = {
    "Lightning Fabric `ddp_notebook`": """
from lightning.fabric import Fabric
def cell():
    Fabric(accelerator=DEVICE, devices=2, strategy="ddp_notebook").launch(step)
""",
    "Accelerate `notebook_launcher`": """
import socket
from accelerate import notebook_launcher
def cell():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    notebook_launcher(step_in_new_group, num_processes=2, use_port=str(port))
""",
}

SPAWN = """
def spawned(rank):
    step_in_new_group(init_method=f"file://{os.path.dirname(__file__)}/store", rank=rank, world_size=2)

if __name__ == "__main__":
    print(timed(lambda: torch.multiprocessing.spawn(spawned, nprocs=2)))
"""


def python(*arguments):
    """The number that a fresh Python prints last."""
    done = subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True)
    return float(done.stdout.split()[-1])


def import_seconds(statement):
    return python("-c", f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)")


def spawn_seconds(step):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "spawn.py")
        script.write_text(step + SPAWN)
        return python(str(script))


def cell_seconds(kernel, code):
    began = time.perf_counter()
    kernel.run(code)
    return time.perf_counter() - began


def measure(device, rounds):
    step = f"DEVICE = {device!r}\n{STEP}"
    seconds = defaultdict(list)
    with contextlib.ExitStack() as stack:
        peers = {name: stack.enter_context(Kernel()) for name in PEERS}
        for name, kernel in list(peers.items()):
            warm_up = kernel.run(f"{step}{PRELOAD}{PEERS[name]}cell()", check=False)
            if warm_up.error:
                print(f"Leaving out {name}: {warm_up.traceback[-500:]}", file=sys.stderr)
                del peers[name]
        for _ in range(rounds):
            seconds["spawn"].append(spawn_seconds(step))
            with Kernel() as ours:
                ours.run(step + LORAKIT)
                seconds["first"].append(cell_seconds(ours, "cell()"))
                for name, kernel in {"warm": ours, **peers}.items():
                    cells = [cell_seconds(kernel, "cell()") for _ in range(WARM_CELLS_PER_ROUND)]
                    seconds[name].append(statistics.median(cells))
                seconds["crash"].append(cell_seconds(ours, "crash_then_cell()"))
            seconds["torch"].append(import_seconds("import torch"))
            seconds["lorakit"].append(import_seconds("import lorakit"))
            seconds["launch"].append(import_seconds("from lorakit import launch"))
    return seconds


def print_table(seconds):
    rows = [("warm cell", "warm", name, name) for name in PEERS if name in seconds]
    rows += [
        ("first launch in a new kernel", "first", "`mp.spawn` from a script", "spawn"),
        ("a crash, and the next cell", "crash", "our first launch", "first"),
        ("`import lorakit`", "lorakit", "`import torch`", "torch"),
        ("`from lorakit import launch`", "launch", "`import torch`", "torch"),
    ]
    table = []
    for what, ours, label, theirs in rows:
        times = [f"{statistics.median(seconds[side]):.3f} s" for side in (ours, theirs)]
        ratio = contenders.spread(a / b for a, b in zip(seconds[ours], seconds[theirs], strict=True))
        table.append([what, times[0], label, times[1], ratio])
    contenders.print_table(["what", "lorakit", "against", "its time", "ratio"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    print_table(measure(options.device, options.rounds))
