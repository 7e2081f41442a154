"""The program that each rank runs.

Its main thread runs jobs, one after another. A second thread tells the caller where the job is, and
interrupts it on request.
"""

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
from lorakit.ranks import rank_state, serialization, stalls
from lorakit.ranks.channel import Channel
from lorakit.ranks.job import RemoteError
from lorakit.ranks.rank_state import RankState
from lorakit.ranks.serialization import Serialized, serialize

_LATE_FAULT = (
    "The GPU reported this after the job had returned. To see which line caused it, set "
    'os.environ["CUDA_LAUNCH_BLOCKING"] = "1" and run it again.'
)

is_rank = False
#: What this process keeps between jobs, whether lorakit or torchrun started it.
state = RankState()


@dataclass(frozen=True)
class WorkerConfig:
    """The first message that a rank receives."""

    rank: int
    size: int
    device: str
    keep_state: bool


@dataclass(frozen=True)
class JobRequest:
    """One job. Its `number` counts from 1; with `regroup` the ranks first make a new process group."""

    number: int
    call: Serialized
    caller_state: rank_state.CallerState
    regroup: bool


@dataclass(frozen=True)
class JobOutcome:
    """How a job ended on one rank, and what it left behind.

    A GPU rank sends one more message once it has cleaned up: None, or the error that its GPU reported.
    """

    result: Serialized | RemoteError
    counts: dict[str, int]  # How many collectives the rank has begun in each process group.
    unfinished: list[stalls.Wait]
    groups_made: int
    needs_new_group: bool
    keeps_state: bool  # Whether the rank's `RankState` holds anything.
    has_resident: bool
    imported: list[str]  # The modules that the job imported.


def serve(folder: str, requests: int, probes: int, stdout: int, stderr: int) -> None:
    """Run jobs until the caller is gone. The four numbers are open file descriptors."""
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
    rank_state.keep_freed_memory()
    rank_state.reseed()
    worker = _Worker(Channel(socket.socket(fileno=requests)), folder)
    threading.Thread(
        target=worker.answer_probes, args=[Channel(socket.socket(fileno=probes))], daemon=True
    ).start()
    with contextlib.suppress(EOFError):
        while True:
            worker.run_next_job()
    worker.exit()


class _Worker:
    def __init__(self, requests: Channel, folder: str) -> None:
        self.requests, self.folder = requests, folder
        self.config: WorkerConfig = requests.receive()
        if self.config.device == "cpu":
            rank_state.load_gpu_tensors_onto_cpu()
        self.group: Any = None
        self.previous_caller_state: rank_state.CallerState | None = None
        self.running = 0  # The number of the job in progress.
        self.interrupted = -1  # The number of the job that the caller wants interrupted.
        self.modules = set(sys.modules)
        # It holds the job's tensors until the reply is sent: after a GPU's fault, freeing one can abort.
        self._failure: BaseException | None = None

    def run_next_job(self) -> None:
        request: JobRequest = self.requests.receive()
        started = time.time_ns()
        signal.signal(signal.SIGINT, self._on_interrupt)
        with contextlib.nullcontext() if self.config.keep_state else rank_state.restoring_process_state():
            result = self._call(request)
            signal.signal(signal.SIGINT, self._on_interrupt)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        serialization.record_loaded_modules(started)
        # The reply comes before the clean-up, because CUDA's calls wait behind a collective that no peer
        # answers, and fail after a fault on the GPU.
        self.requests.send(self._outcome(result))
        del request, result
        self._failure = None
        fault = self._clean_up()
        if self.config.device == "cuda":
            self.requests.send(fault)

    def _outcome(self, result: Serialized | RemoteError) -> JobOutcome:
        imported = sorted(sys.modules.keys() - self.modules)
        self.modules.update(imported)
        try:
            groups = (*stalls.collective_status(), dist.get_pg_count(), self._needs_new_group())
        except RuntimeError:  # NCCL's flight recorder asks the GPU too. `_clean_up` reports the fault.
            groups = ({}, [], dist.get_pg_count(), True)
        return JobOutcome(result, *groups, not state.is_empty, state.resident is not None, imported)

    def _clean_up(self) -> RemoteError | None:
        """Prepare for the next job. Returns the error if one of the last job's GPU kernels has failed."""
        try:
            if not self.config.keep_state:
                rank_state.reseed()
            # An open Trainer's next call needs the same memory, and collecting garbage is slower than a step.
            if state.resident is None:
                rank_state.release_memory()
        except RuntimeError as error:
            error.add_note(_LATE_FAULT)
            return RemoteError.of(error)
        return None

    def _call(self, request: JobRequest) -> Serialized | RemoteError:
        pid = os.getpid()
        try:
            try:
                request.caller_state.adopt(self.config.rank, self.config.size, self.previous_caller_state)
                self.previous_caller_state = request.caller_state if self.config.keep_state else None
                serialization.unload_edited_modules()
                if request.regroup:
                    self._join_group(request.number)
                self.running = request.number
                self._on_interrupt()  # The interrupt may have come before the job began.
                function, *args = request.call.load()
                return serialize({"The result": state.call(function, args, self.config.device)}, back=True)
            finally:
                self.running = 0
                if os.getpid() != pid:  # A process that the job forked must not reply for the rank.
                    os._exit(0)
        except BaseException as error:
            self.running, self._failure = 0, error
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
        store.set_timeout(LONG_WAIT)  # A slow rank is no error, and the caller detects real hangs.
        hook = sys.excepthook  # `init_process_group` wraps it on every call.
        dist.init_process_group(
            backend_for(device), store=store, rank=rank, world_size=size, timeout=LONG_WAIT
        )
        sys.excepthook, self.group = hook, dist.group.WORLD

    def _needs_new_group(self) -> bool:
        """Whether the job destroyed or replaced the default group, or may have left a message or a group."""
        if not dist.is_initialized():
            return True
        if self.config.keep_state:
            return False
        if stalls.has_sent_or_received():  # There is no way to know whether every send was received.
            return True
        cached = {self.group.group_name}.union(*map(mesh_group_names, layout.meshes_of(self.group)))
        return dist.group.WORLD is not self.group or not group_names() <= cached

    def answer_probes(self, probes: Channel) -> None:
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
        self.exit()

    def exit(self) -> None:
        """Clean up once the caller is gone. The fork server does that too, unless it has been killed."""
        shutil.rmtree(self.folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)
