"""`torch.cuda` on top of shim.cpp, and the counters that tests read."""

import contextlib
import ctypes
import os
import time
import traceback
from collections import Counter
from types import SimpleNamespace

import torch
import torch.distributed as dist

GPUS = int(os.environ["PRETEND_GPUS"])


def _load_shim():
    # It overrides c10d's CUDA kernels, and torch warns of that from C++.
    with open(os.devnull, "w") as quiet:
        stderr = os.dup(2)
        os.dup2(quiet.fileno(), 2)
        try:
            return ctypes.CDLL(os.environ["PRETEND_GPU_SHIM"])
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


_shim = _load_shim()
_shim.install(GPUS, os.fsencode(os.environ["PRETEND_GPU_LEDGER"]))
_shim.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_int64]
_generator = torch.Generator()
torch.ops.pretend_cuda.use_generator(_generator)


def _number(name, *args):
    function = getattr(_shim, name)
    function.restype = ctypes.c_int64
    return function(*args)


def syncs():
    """How many copies and reads have made this process wait for its GPU."""
    return _number("sync_count")


def kernels():
    """How many operators this process has launched."""
    return _number("kernel_count")


def pinned():
    """This process's bytes of pinned host memory."""
    return _number("pinned_memory")


def machine_held(gpu=0):
    """The bytes that all processes together hold on a GPU."""
    return _number("machine_held", gpu)


def machine_peak(gpu=0):
    """The most of `machine_held` since `reset_machine_peak`."""
    return _number("machine_peak", gpu)


def reset_machine_peak(gpu=0):
    _shim.reset_machine_peak(gpu)


def _is_plumbing(file):
    return "/torch/" in file or file == __file__


@contextlib.contextmanager
def watching_syncs():
    """Yields a Counter of the block's waits, by the innermost line outside torch."""
    places = Counter()

    @ctypes.CFUNCTYPE(None)
    def note():
        frames = [frame for frame in traceback.extract_stack()[:-1] if not _is_plumbing(frame.filename)]
        places[f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "backward"] += 1

    _shim.watch_syncs(note)
    try:
        yield places
    finally:
        _shim.watch_syncs(None)


class Event:
    def __init__(self, *args, **kwargs):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def elapsed_time(self, other):
        return (other.time - self.time) * 1000

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    synchronize = wait


class Stream:
    device_type = "cuda"

    def __init__(self, *args, **kwargs):
        pass

    @property
    def device(self):
        return torch.device("cuda", _shim.get_device())

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def is_capturing(self):
        return False

    def wait_event(self, other=None):
        pass

    wait_stream = synchronize = wait_event


_stream = Stream()
_started_in = None


def _start():
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    _started_in = os.getpid()
    torch.cuda._initialized = True  # Otherwise recomputation wouldn't replay this device's random numbers.


def _current_device():
    _start()
    return _shim.get_device()


def _index(device):
    index = device if isinstance(device, int) else torch.device(device or "cuda").index
    return _shim.get_device() if index is None else index


def _set_device(device):
    _start()
    _shim.set_device(_index(device))


@contextlib.contextmanager
def _on_device(device):
    before = _shim.get_device()
    _set_device(device)
    try:
        yield
    finally:
        _shim.set_device(before)


def _free_and_total(device=None):
    _start()
    total = _number("total_memory")
    return total - machine_held(_index(device)), total


def _capability(device=None):
    return tuple(map(int, os.environ.get("PRETEND_GPU_CAPABILITY", "8.0").split(".")))


def _properties(device=None):
    _start()
    total, (major, minor) = _number("total_memory"), _capability()
    return SimpleNamespace(
        name="Pretend GPU", major=major, minor=minor, total_memory=total, multi_processor_count=1
    )


_CUDA = {
    "is_available": lambda: True,
    "device_count": lambda: GPUS,
    "init": _start,
    "_lazy_init": _start,
    "is_initialized": lambda: _started_in == os.getpid(),
    "current_device": _current_device,
    "set_device": _set_device,
    "device": _on_device,
    "get_device_properties": _properties,
    "get_device_capability": _capability,
    "get_device_name": lambda *_: "Pretend GPU",
    "Event": Event,
    "Stream": Stream,
    "current_stream": lambda *_: _stream,
    "stream": lambda _: contextlib.nullcontext(),
    "synchronize": lambda *_: _shim.count_sync(),
    "is_current_stream_capturing": lambda: False,
    "empty_cache": lambda: None,
    "mem_get_info": _free_and_total,
    "memory_allocated": lambda *_: _number("allocated"),
    "memory_reserved": lambda *_: _number("allocated"),
    "max_memory_allocated": lambda *_: _number("peak_allocated"),
    "reset_peak_memory_stats": lambda *_: _shim.reset_peak(),
    "get_rng_state": lambda *_, **__: _generator.get_state(),
    "set_rng_state": lambda state, *_, **__: _generator.set_state(state),
    "manual_seed": _generator.manual_seed,
    "manual_seed_all": _generator.manual_seed,
    "seed": _generator.seed,
}
_resize_on_cpu = torch.UntypedStorage.resize_
_init_process_group = dist.init_process_group


def _resize(storage, size):
    """FSDP2 frees a gathered weight by resizing its storage."""
    if not storage.is_cuda:
        return _resize_on_cpu(storage, size)
    if not _shim.resize_storage(storage._cdata, size):
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
    return storage


def _clone(storage):
    """`copy.deepcopy` clones a tensor's storage."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def _init_with_gloo(backend=None, *args, **kwargs):
    return _init_process_group(backend and backend.replace("nccl", "gloo"), *args, **kwargs)


def _attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Fused, as a GPU's is. Left to itself, torch would hold the matrix of scores on this device."""
    if (
        not query.is_cuda
        or torch.is_autocast_enabled()
        or dropout_p
        or query.ndim != 4
        or query.shape[1::2] != value.shape[1::2]
    ):
        return _stock_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and (attn_mask.dtype != query.dtype or attn_mask.requires_grad):
        return _stock_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return fused(query, key, value, is_causal=is_causal, attn_mask=attn_mask, scale=options.get("scale"))[0]


_stock_attention = torch.nn.functional.scaled_dot_product_attention
torch.nn.functional.scaled_dot_product_attention = _attend
vars(torch.cuda).update(_CUDA)
torch.accelerator.current_stream = lambda *_: _stream
torch.UntypedStorage.resize_ = _resize
torch.UntypedStorage.clone = _clone
dist.init_process_group = _init_with_gloo
