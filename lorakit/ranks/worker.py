"""What runs on a rank: jobs on the main thread, and a second thread that answers while they run."""

import contextlib
import faulthandler
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from lorakit.compat import versions
from lorakit.compat.distributed import forget_collectives, forget_meshes, group_names, mesh_group_names
from lorakit.parallel import layout
from lorakit.parallel.process import LONG_WAIT, backend_for
from lorakit.ranks import process_state, serialization, stalls
from lorakit.ranks.channel import Channel
from lorakit.ranks.failures import RemoteError
from lorakit.ranks.rank_state import RankState
from lorakit.ranks.serialization import Serialized, serialize

is_rank = False
#: What this process keeps between jobs, whether lorakit or torchrun started it.
state = RankState()


@dataclass(frozen=True)
class WorkerConfig:
    """A rank's first message."""

    rank: int
    size: int
    device: str
    keep_state: bool


@dataclass(frozen=True)
class JobRequest:
    """One job. Its `number` counts from 1; with `regroup` the ranks first make a new process group."""

    number: int
    call: Serialized
    caller_state: process_state.CallerState
    regroup: bool


@dataclass(frozen=True)
class JobOutcome:
    """How a job ended on one rank, and how that left its process groups (see `stalls.collective_status`)."""

    result: Serialized | RemoteError
    counts: dict[str, int]
    unfinished: list[stalls.Wait]
    groups_made: int
    spoiled_group: bool
    keeps_state: bool
    imported: list[str]


def serve(folder: str, requests: int, probes: int, stdout: int, stderr: int) -> None:
    """A rank's program. The numbers are open descriptors."""
    global is_rank
    is_rank = versions.is_checked = True
    for descriptor in (requests, probes):
        os.set_inheritable(descriptor, False)
    for name, source, target in (("stdout", stdout, 1), ("stderr", stderr, 2)):
        os.dup2(source, target)
        os.close(source)
        setattr(sys, name, os.fdopen(target, "w", 1, "utf-8", "backslashreplace", closefd=False))
    faulthandler.enable(all_threads=False)
    # DataLoader workers put their sockets here, where they are removed even after a kill.
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else None, force=True)
    process_state.keep_freed_memory()
    process_state.reseed()
    worker = _Worker(Channel(socket.socket(fileno=requests)), folder)
    threading.Thread(target=worker.answer, args=[Channel(socket.socket(fileno=probes))], daemon=True).start()
    with contextlib.suppress(EOFError):
        while True:
            worker.take_job()
    worker.vanish()


class _Worker:
    def __init__(self, requests: Channel, folder: str) -> None:
        self.requests, self.folder = requests, folder
        self.config: WorkerConfig = requests.receive()
        self.group: Any = None
        self.kept: process_state.CallerState | None = None
        self.running = 0  # The number of the job in progress.
        self.interrupted = -1
        self.modules = set(sys.modules)

    def take_job(self) -> None:
        request: JobRequest = self.requests.receive()
        started = time.time_ns()
        signal.signal(signal.SIGINT, self._on_interrupt)
        with contextlib.nullcontext() if self.config.keep_state else process_state.restoring_process_state():
            result = self._attempt(request)
            signal.signal(signal.SIGINT, self._on_interrupt)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        serialization.record_loaded_modules(started)
        # A resident's next call would need the same memory again, and a collection takes longer than a step.
        releases = state.resident is None
        if releases and self.config.device == "cuda":
            # Before the answer, since another pool's job may come next.
            process_state.release_memory()
        imported = sorted(sys.modules.keys() - self.modules)
        self.modules.update(imported)
        groups = (*stalls.collective_status(), dist.get_pg_count(), self._group_is_spoiled())
        self.requests.send(JobOutcome(result, *groups, keeps_state=not state.is_empty, imported=imported))
        del request, result
        if releases:
            process_state.release_memory()

    def _attempt(self, request: JobRequest) -> Serialized | RemoteError:
        pid = os.getpid()
        try:
            try:
                request.caller_state.adopt(self.config.rank, self.config.size, self.kept)
                self.kept = request.caller_state if self.config.keep_state else None
                serialization.unload_edited_modules()
                if request.regroup:
                    self._join_group(request.number)
                self.running = request.number
                self._on_interrupt()  # In case it came early.
                function, *args = request.call.load()
                return serialize({"The result": state.call(function, args, self.config.device)}, back=True)
            finally:
                self.running = 0
                if os.getpid() != pid:  # A fork that the job made must not answer for the rank.
                    os._exit(0)
        except BaseException as error:
            self.running = 0
            return RemoteError.of(error)

    def _on_interrupt(self, *_: object) -> None:
        if self.running == self.interrupted:
            self.interrupted = -1
            raise KeyboardInterrupt

    def _join_group(self, number: int) -> None:
        rank, size, device = self.config.rank, self.config.size, self.config.device
        if dist.is_initialized():
            dist.destroy_process_group()
        forget_meshes()
        forget_collectives()
        if device == "cuda":
            torch.cuda.set_device(rank)
        store = dist.FileStore(os.path.join(self.folder, f"store-{number}"), size)
        store.set_timeout(LONG_WAIT)  # Waiting for a slow rank is no fault, and hangs are found by looking.
        hook = sys.excepthook  # Each new group would wrap it once more.
        dist.init_process_group(
            backend_for(device), store=store, rank=rank, world_size=size, timeout=LONG_WAIT
        )
        sys.excepthook, self.group = hook, dist.group.WORLD

    def _group_is_spoiled(self) -> bool:
        """Whether the job destroyed or replaced the default group, or may have left something in it."""
        if not dist.is_initialized():
            return True
        if self.config.keep_state:
            return False
        if stalls.has_sent_or_received():  # Nothing says whether every send was received.
            return True
        cached = {self.group.group_name}.union(*map(mesh_group_names, layout.meshes_of(self.group)))
        return dist.group.WORLD is not self.group or not group_names() <= cached

    def answer(self, probes: Channel) -> None:
        main = threading.main_thread().ident or 0
        with contextlib.suppress(EOFError):
            while True:
                question, number = probes.receive()
                if question == "interrupt":
                    self.interrupted = number
                    signal.pthread_kill(main, signal.SIGINT)
                else:
                    frame = sys._current_frames()[main] if self.running else None
                    probes.send((number, stalls.locate(frame)))
                    del frame  # It holds the job's variables.
        self.vanish()

    def vanish(self) -> None:
        """The caller is gone. The fork server would do this too, unless it was killed as well."""
        shutil.rmtree(self.folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
