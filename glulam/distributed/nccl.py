"""NCCL communicators, started over MPI. TensorRT engines and our own collectives share them."""

from __future__ import annotations

import ctypes
import functools
import os
import socket
from typing import Any

import torch

from glulam import logger
from glulam.distributed import mpi
from glulam.errors import DependencyError, ParallelError

_UINT8, _SUM = 1, 0
_DTYPES = {
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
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


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        reason = library().ncclGetErrorString(status).decode()
        raise ParallelError(f"{function} failed: {reason}; set NCCL_DEBUG=WARN for the cause")


class Communicator:
    """One rank's end of an NCCL group. Collectives run on the current CUDA stream."""

    def __init__(self, group: tuple[int, ...], device: torch.device) -> None:
        peers = mpi.communicator(group)
        self.size, self.device = len(group), device
        gpu = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
        if len(set(peers.allgather(gpu))) < self.size:
            _share_gpu()
        identity = _UniqueId()
        if peers.rank == 0:
            _call("ncclGetUniqueId", ctypes.byref(identity))
        identity = _UniqueId.from_buffer_copy(peers.bcast(bytes(identity)))
        self._handle = ctypes.c_void_p()
        with torch.cuda.device(device):
            _call("ncclCommInitRank", ctypes.byref(self._handle), self.size, identity, peers.rank)

    def capsule(self) -> object:
        """The `ncclComm_t`, as TensorRT's `set_communicator` takes it."""
        pointer = ctypes.c_void_p
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, pointer, ctypes.c_char_p, pointer)
        return signature(("PyCapsule_New", ctypes.pythonapi))(self._handle, _CAPSULE_NAME, None)

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum of every rank's contiguous `x`."""
        total = torch.empty_like(x)
        self._enqueue("ncclAllReduce", x, total, x.numel(), _DTYPES[x.dtype], _SUM)
        return total

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """Every rank's contiguous `x`, stacked on a new first axis."""
        stacked = x.new_empty((self.size, *x.shape))
        self._enqueue("ncclAllGather", x, stacked, x.nbytes, _UINT8)
        return stacked

    def _enqueue(self, function: str, x: torch.Tensor, out: torch.Tensor, *options: int) -> None:
        stream = torch.cuda.current_stream(self.device).cuda_stream
        _call(function, x.data_ptr(), out.data_ptr(), *options, self._handle, stream)


def _share_gpu() -> None:
    """NCCL refuses two ranks on one GPU of one host, so each rank names a host of its own."""
    logger.info("ranks share a GPU: collectives go over loopback, which is right but slow")
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-rank{mpi.mpi_rank()}"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")


@functools.cache
def communicator(group: tuple[int, ...], device: torch.device) -> Communicator:
    """The communicator of `group`, which lasts as long as the process."""
    return Communicator(group, device)
