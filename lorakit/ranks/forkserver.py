"""The clean process that ranks are forked from, and that clears up after them.

It has imported torch and computed nothing, so a fork of it is safe and takes milliseconds. Unlike the stock
fork server it never runs the caller's `__main__` and has no socket file.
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
from importlib import import_module
from multiprocessing.connection import wait
from typing import Any

from lorakit.ranks.channel import Channel

# What any sharded step imports. More would slow the first launch, fewer every restart.
_PRELOADED = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor.debug",
    "torch._dynamo",
    "lorakit.ranks.worker",
)
_SAFE_TO_FORK = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Looks for GPUs without starting CUDA.
    "OPENBLAS_NUM_THREADS": "1",  # NumPy would start a thread per core.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # macOS
}
_FOLDER_BYTES = 1024
_server: tuple[subprocess.Popen, socket.socket] | None = None
_lock = threading.Lock()


def fork_rank(folder: str, lifeline: socket.socket, *descriptors: int) -> int:
    """Start a rank that owns `descriptors` and keeps its temporary files in `folder`, and return its pid.

    Its exit code will be written to `lifeline`; hanging that up kills it.
    """
    global _server
    with _lock:
        if _server is None or _server[0].poll() is not None:
            _server = _start()
        process, requests = _server
        request = os.fsencode(folder).ljust(_FOLDER_BYTES, b"\0")
        try:
            socket.send_fds(requests, [request], [lifeline.fileno(), *descriptors])
            return Channel(requests).receive()
        except (EOFError, ConnectionError):
            raise OSError(f"the process that forks them ended with code {process.wait()}") from None


@atexit.register
def stop() -> None:
    """End the server and every rank that it forked."""
    global _server
    if server := _server:
        server[0].terminate()  # Before the lock, which `fork_rank` holds while the server imports torch.
        with _lock:
            server[0].wait()
            server[1].close()
            _server = None if _server is server else _server


def _disown() -> None:
    global _server, _lock
    _server, _lock = None, threading.Lock()


def _start() -> tuple[subprocess.Popen, socket.socket]:
    ours, theirs = socket.socketpair()
    path = [entry for entry in sys.path if isinstance(entry, str)]
    program = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve()"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", program, str(theirs.fileno()), str(os.getpid()), *path],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=os.environ | _SAFE_TO_FORK,
            start_new_session=True,  # Jupyter interrupts the kernel's whole process group.
        )
    return process, ours


def serve() -> None:
    """The server's program: fork ranks on request until the caller is gone."""
    requests, caller = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    _preload(caller)
    ranks: dict[Channel, tuple[Any, str]] = {}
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
                request, descriptors, _, _ = socket.recv_fds(requests, _FOLDER_BYTES, 8)
                if not request:
                    break
                lifeline = Channel(socket.socket(fileno=descriptors[0]))
                folder = os.fsdecode(request.rstrip(b"\0"))
                process = _fork(folder, descriptors[1:], [requests, exits, on_exit, lifeline, *ranks])
                ranks[lifeline] = process, folder
                Channel(requests).send(process.pid)
    finally:
        for lifeline in list(ranks):
            _reap(lifeline, ranks)
    os._exit(0)


def _preload(caller: int) -> None:
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == caller or os._exit(0))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()  # The ranks' collections then skip all of torch.
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _fork(folder: str, descriptors: list[int], not_inherited: list[Any]) -> Any:
    import torch.multiprocessing

    from lorakit.ranks import worker

    def become_rank() -> None:
        os.setpgid(0, 0)  # So that its own children, such as DataLoader workers, are killed with it.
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


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
