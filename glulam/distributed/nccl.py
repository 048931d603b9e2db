"""NCCL communicators, started over MPI. TensorRT engines and our own collectives share them."""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from glulam import logger
from glulam.distributed import mpi, watchdog
from glulam.distributed.beacon import Beacon
from glulam.errors import DependencyError, ParallelError

_UINT8, _SUM, _SUCCESS, _IN_PROGRESS = 1, 0, 0, 7
DTYPES = {
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
_ON_GPU = "a collective on the GPU"
_CAPSULE_NAME = b"ncclComm_t"  # a capsule keeps a pointer to its name, so this must stay alive


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


@functools.cache
def library() -> ctypes.CDLL:
    """NCCL: the copy that torch's CUDA build has loaded, or else the system's."""
    try:
        nccl = ctypes.CDLL("libnccl.so.2", mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise DependencyError(
            f"tensor parallelism on GPUs needs NCCL ({error}); install a CUDA build of torch"
        ) from error
    pointer, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    nccl.ncclCommInitRank.argtypes = (pointer, number, _UniqueId, number)
    nccl.ncclAllReduce.argtypes = (pointer, pointer, size, number, number, pointer, pointer)
    nccl.ncclAllGather.argtypes = (pointer, pointer, size, number, pointer, pointer)
    nccl.ncclGetErrorString.restype = ctypes.c_char_p
    return nccl


def _failure(what: str, status: int) -> str:
    reason = library().ncclGetErrorString(status).decode()
    return f"{what} failed: {reason}; set NCCL_DEBUG=WARN for the cause"


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise ParallelError(_failure(function, status))


class Communicator:
    """One rank's end of an NCCL group. Collectives run on the current CUDA stream.

    It is never destroyed: ncclCommDestroy hangs while a CUDA graph that used it is alive.
    """

    def __init__(self, group: tuple[int, ...], device: torch.device) -> None:
        self.group, self.device = group, device
        self._handle = ctypes.c_void_p()
        gpu = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
        with mpi.collective(group, "the start of NCCL") as peers, ExitStack() as stack:
            stack.enter_context(torch.cuda.device(device))
            if len(set(gpus := peers.allgather(gpu))) < len(group):
                stack.enter_context(_sharing_gpu([host for host, _ in gpus]))
            identity = _UniqueId()
            if peers.rank == 0:
                _call("ncclGetUniqueId", ctypes.byref(identity))
            identity = _UniqueId.from_buffer_copy(peers.bcast(bytes(identity)))
            _call("ncclCommInitRank", ctypes.byref(self._handle), len(group), identity, peers.rank)
            self._beacon = Beacon(device)
        watchdog.watch(watchdog.Wait(_ON_GPU, group, self._beacon.stuck, self._fault))
        atexit.register(self._finish, os.getpid())

    def _fault(self) -> str:
        """An error that NCCL's own threads met, such as a lost connection, which stalls the GPU.

        NCCL answers from host memory, with no CUDA call that could break another thread's capture.
        """
        status = ctypes.c_int()
        library().ncclCommGetAsyncError(self._handle, ctypes.byref(status))
        return "" if status.value in (_SUCCESS, _IN_PROGRESS) else _failure("NCCL", status.value)

    def _finish(self, owner: int) -> None:
        """The other ranks need the collectives that this one has queued but not yet run."""
        if os.getpid() == owner:
            torch.cuda.synchronize(self.device)

    def capsule(self) -> object:
        """The `ncclComm_t`, as TensorRT's `set_communicator` takes it."""
        pointer = ctypes.c_void_p
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, ctypes.c_char_p, pointer)
        return signature(("PyCapsule_New", ctypes.pythonapi))(self._handle, _CAPSULE_NAME, None)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's contiguous `x`."""
        total = torch.empty_like(x)
        self._enqueue("ncclAllReduce", x, total, x.numel(), DTYPES[x.dtype], _SUM)
        return total

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's contiguous `x`, stacked on a new first axis."""
        stacked = x.new_empty((len(self.group), *x.shape))
        self._enqueue("ncclAllGather", x, stacked, x.nbytes, _UINT8)
        return stacked

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Put a block that queues collectives under the timeout, on the host and on the GPU."""
        with watchdog.waiting(_ON_GPU, self.group), self._beacon.lit():
            yield

    def _enqueue(self, function: str, x: torch.Tensor, out: torch.Tensor, *options: int) -> None:
        with torch.cuda.device(self.device), self.watched():
            stream = torch.cuda.current_stream().cuda_stream
            _call(function, x.data_ptr(), out.data_ptr(), *options, self._handle, stream)


@contextmanager
def _sharing_gpu(hosts: Sequence[str]) -> Iterator[None]:
    """NCCL refuses two ranks on one GPU of one host, so each rank names a host of its own.

    It reads these variables when it starts, so they need not stay in the user's environment.
    """
    host = socket.gethostname()
    avoidable = hosts.count(host) <= torch.cuda.device_count()
    (logger.warning if avoidable else logger.info)(
        "ranks share a GPU: collectives go over sockets, which is right but slow"
    )
    wanted = {"NCCL_HOSTID": f"{host}-rank{mpi.mpi_rank()}"}
    if set(hosts) == {host}:
        local = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        wanted |= {name: value for name, value in local.items() if name not in os.environ}
    before = {name: os.environ[name] for name in wanted if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)


@functools.cache
def communicator(group: tuple[int, ...], device: torch.device) -> Communicator:
    """The communicator of `group`, which lasts as long as the process."""
    return Communicator(group, device)


@contextmanager
def watched(groups: Iterable[tuple[int, ...]], device: torch.device) -> Iterator[None]:
    """`Communicator.watched`, for work such as a TensorRT engine's that calls NCCL itself."""
    with ExitStack() as stack:
        for group in groups:
            stack.enter_context(communicator(group, device).watched())
        yield
