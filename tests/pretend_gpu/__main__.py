"""Run a command, and all that it starts, with pretend GPUs.

    python tests/pretend_gpu 2 pytest -m gpu

Real GPUs are used if there are enough. Where the shim can't be built, the command is skipped and that is
said. See README.md in this folder.
"""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent


class CannotPretend(Exception):
    pass


def built_shim() -> Path:
    """shim.cpp, compiled for this torch. The first call takes about a minute."""
    source = HERE / "shim.cpp"
    key = hashlib.sha256(source.read_bytes() + (TORCH / "version.py").read_bytes() + bytes(TORCH)).hexdigest()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lorakit-pretend-gpu")
    shim = cache / f"{key[:12]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not shim.exists():
            compile_shim(source, shim)
    return shim


def compile_shim(source: Path, shim: Path) -> None:
    if sys.platform != "linux" or not shutil.which("g++"):
        raise CannotPretend("they need Linux and g++")
    print("Building the pretend GPU...", file=sys.stderr)
    draft, libraries = shim.with_suffix(".draft"), TORCH / "lib"
    command = ["g++", "-std=c++20", "-O0", "-w", "-shared", "-fPIC", source, "-o", draft]
    command += [f"-I{TORCH / 'include'}", f"-L{libraries}", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{libraries}"]
    compiler = subprocess.run(command, capture_output=True, text=True)
    if compiler.returncode:
        raise CannotPretend(f"g++ failed on this torch:\n{compiler.stderr[-2000:]}")
    draft.rename(shim)


def run(gpus: int, command: list[str]) -> int:
    if (TORCH / "lib" / "libtorch_cuda.so").exists():
        import torch

        if torch.cuda.device_count() < gpus:
            raise CannotPretend(f"they need a CPU build of torch, and there aren't {gpus} real GPUs")
        return subprocess.call(command)
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join(filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")]))
        settings = {
            "PRETEND_GPUS": str(gpus),
            "PRETEND_GPU_SHIM": str(built_shim()),
            "PRETEND_GPU_LEDGER": os.path.join(folder, "ledger"),
        }
        return subprocess.call(command, env=os.environ | settings | {"PYTHONPATH": path})


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    try:
        sys.exit(run(int(sys.argv[1]), sys.argv[2:]))
    except CannotPretend as reason:
        print(f"SKIPPED `{' '.join(sys.argv[2:])}`: no pretend GPUs, as {reason}.", file=sys.stderr)
