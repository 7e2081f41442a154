"""The clean process that ranks are forked from, and that cleans up after them.

It has imported torch and computed nothing, so a fork of it is safe and takes milliseconds. Unlike
multiprocessing's fork server, it never runs the caller's `__main__` and has no socket file.

Once a job has needed more of lorakit or transformers, the server imports that too. Otherwise every rank
would spend seconds on the import, and then scan its objects in the garbage collection after every job.

The first half of this file runs in the caller, and the second half in the server.
"""

import atexit
import contextlib
import gc
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from multiprocessing.connection import wait
from typing import Any

from lorakit.ranks.channel import Channel

# Every sharded step imports these. Anything more would slow down the first launch.
_ALWAYS_IMPORTED = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor.debug",
    "torch._dynamo",
    "lorakit.ranks.worker",
)
_SAFE_TO_FORK = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # torch then looks for GPUs without starting CUDA.
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread per core.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # pandas imports pyarrow, which would start one.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # macOS
    "MPLBACKEND": "agg",  # The caller's backend may need a kernel.
}
# The libraries in a server read these on import, so each combination of values has its own server.
_READ_ON_IMPORT = ("HF_", "TRANSFORMERS_", "CUDA_VISIBLE_DEVICES")

_servers: dict[frozenset, tuple[subprocess.Popen, socket.socket]] = {}
_preloaded: dict[str, None] = {}  # An ordered set.
_lock = threading.RLock()


def preload(modules: Iterable[str]) -> None:
    """Have the server import those of lorakit and transformers before its next fork."""
    _preloaded.update({name: None for name in modules if name.startswith(("lorakit.", "transformers."))})


def start(environment: Mapping[str, str]) -> tuple[subprocess.Popen, socket.socket]:
    """The server for this environment, and the socket to it. It may still be importing torch."""
    key = frozenset(item for item in environment.items() if item[0].startswith(_READ_ON_IMPORT))
    with _lock:
        if key not in _servers or _servers[key][0].poll() is not None:
            _servers[key] = _spawn(environment)
        return _servers[key]


def fork_rank(environment: Mapping[str, str], folder: str, descriptors: list[int]) -> int:
    """Start a rank that keeps its temporary files in `folder`, and return its pid.

    The first descriptor is the rank's lifeline: the server writes the exit code to it, and kills the rank
    when the caller hangs up. The others are passed to `worker.serve`.
    """
    with _lock:
        process, requests = start(environment)
        try:
            socket.send_fds(requests, [b"\0"], descriptors)
            Channel(requests).send((folder, list(_preloaded)))
            return Channel(requests).receive()
        except (EOFError, ConnectionError):
            raise OSError(f"the process that forks them ended with code {process.wait()}") from None


def _spawn(environment: Mapping[str, str]) -> tuple[subprocess.Popen, socket.socket]:
    ours, theirs = socket.socketpair()
    path = [entry for entry in sys.path if isinstance(entry, str)]
    program = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve()"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", program, str(theirs.fileno()), str(os.getpid()), *path],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env={**environment, **_SAFE_TO_FORK},
            start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
        )
    return process, ours


@atexit.register
def stop() -> None:
    """End the servers and every rank that they forked."""
    _preloaded.clear()
    for key, (process, requests) in list(_servers.items()):
        process.terminate()  # This comes before the lock, which `fork_rank` holds while the server imports.
        with _lock:
            process.wait()
            requests.close()
            if _servers.get(key) == (process, requests):
                del _servers[key]


def _forget_servers() -> None:
    """A fork of the caller must neither use nor stop its parent's servers."""
    global _lock
    _servers.clear()
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_servers)


def serve() -> None:
    """The server's program: fork ranks on request until the caller is gone."""
    requests, caller = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    # Until the loop below runs, a timer checks that the caller is still there.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == caller or os._exit(0))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    with _freezing():
        for name in _ALWAYS_IMPORTED:
            import_module(name)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)

    ranks: dict[Channel, tuple[Any, str]] = {}  # Each rank's process and folder, by its lifeline.
    tried = 0  # How many of the caller's `_preloaded` have been imported. That list only grows.
    signal.signal(signal.SIGTERM, lambda *_: requests.shutdown(socket.SHUT_RD))
    exits, on_exit = socket.socketpair()
    on_exit.setblocking(False)
    signal.set_wakeup_fd(on_exit.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        # A fork of the caller can hold its end of `requests` open, so the parent is watched as well.
        while os.getppid() == caller:
            ready = wait([requests, exits, *ranks], timeout=0.5)  # type: ignore[list-item]
            if exits in ready:
                exits.recv(4096)
            for lifeline, (process, _) in list(ranks.items()):
                if lifeline in ready or not process.is_alive():
                    _reap(lifeline, ranks)
            if requests in ready:
                _, descriptors, _, _ = socket.recv_fds(requests, 1, 8)
                folder, modules = Channel(requests).receive()
                _import_for_ranks(modules[tried:])
                tried = len(modules)
                lifeline = Channel(socket.socket(fileno=descriptors[0]))
                process = _fork(folder, descriptors[1:], [requests, exits, on_exit, lifeline, *ranks])
                ranks[lifeline] = process, folder
                Channel(requests).send(process.pid)
    except EOFError:
        pass
    finally:
        for lifeline in list(ranks):
            _reap(lifeline, ranks)
    os._exit(0)


@contextlib.contextmanager
def _freezing() -> Iterator[None]:
    """Keep what the block imports out of the garbage collection that a rank runs after each job."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _import_for_ranks(modules: list[str]) -> None:
    import torch

    # Some packages that transformers imports start CUDA, and a fork can't use CUDA after that.
    if torch.backends.cuda.is_built() and torch.cuda.device_count():
        return
    with _freezing():
        for name in modules:
            with contextlib.suppress(Exception):  # The rank that needs it reports the error.
                import_module(name)
    # On some CPUs bitsandbytes asks the hub for a kernel when it is imported. Forks can't share a connection.
    if hub := sys.modules.get("huggingface_hub"):
        hub.close_session()


def _fork(folder: str, descriptors: list[int], not_inherited: list[Any]) -> Any:
    import torch.multiprocessing

    from lorakit.ranks import worker

    def become_rank() -> None:
        os.setpgid(0, 0)  # Its own children, such as DataLoader workers, are then killed with it.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for end in not_inherited:
            end.close()
        worker.serve(folder, *descriptors)

    os.makedirs(folder, mode=0o700, exist_ok=True)
    process = torch.multiprocessing.get_context("fork").Process(target=become_rank, name="lorakit-rank")
    process.start()
    for descriptor in descriptors:
        os.close(descriptor)
    return process


def _reap(lifeline: Channel, ranks: dict[Channel, tuple[Any, str]]) -> None:
    process, folder = ranks.pop(lifeline)
    process.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    if all(folder != other for _, other in ranks.values()):
        shutil.rmtree(folder, ignore_errors=True)
    lifeline.send(process.exitcode)
    lifeline.close()
    process.close()
