"""Windows in host memory: a `memfd` has no name, so nothing can collide or leak."""

import ctypes
import errno
import math
import mmap
import os
from io import FileIO

import torch
from torch import Tensor

_PROT_NONE = 0
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
_MREMAP_TO_ADDRESS = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_MADV_HUGEPAGE = 14
_HUGE_PAGE_BYTES = 2**21
_MAP_FAILED = ctypes.c_void_p(-1).value

# Python's mmap cannot choose the address, and conda's Python has no os.memfd_create.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.mremap.restype = ctypes.c_void_p
_libc.mremap.argtypes = (ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class SharedMemory:
    granularity = mmap.PAGESIZE

    def reserve(self, nbytes: int, /) -> int:
        return _map(None, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def unreserve(self, address: int, nbytes: int, /) -> None:
        _libc.munmap(address, nbytes)

    def create(self, address: int, nbytes: int, shared: bool, /) -> FileIO | None:
        descriptor = _libc.memfd_create(b"hybrid_ep", _MFD_CLOEXEC)
        if descriptor < 0:
            raise _last_error("memfd_create")
        with FileIO(descriptor, "r+") as file:
            file.truncate(nbytes)
            self.attach(address, nbytes, descriptor)
            return FileIO(os.dup(descriptor)) if shared else None

    def attach(self, address: int, nbytes: int, descriptor: int, /) -> None:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _map(address, nbytes, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
        # A forked data-loader worker must not keep the window alive.
        _libc.madvise(address, nbytes, mmap.MADV_DONTFORK)

    def create_on_fabric(self, address: int, nbytes: int, /) -> bytes:
        raise OSError(errno.ENOTSUP, "host memory has no fabric")

    def attach_from_fabric(self, address: int, nbytes: int, handle: bytes, /) -> None:
        raise OSError(errno.ENOTSUP, "host memory has no fabric")

    def unmap(self, address: int, nbytes: int, /) -> None:
        _map(address, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED)

    def move(self, address: int, nbytes: int, target: int, /) -> None:
        # An old size of 0 maps it a second time, so that the old addresses stay reserved.
        if _libc.mremap(address, 0, nbytes, _MREMAP_TO_ADDRESS, target) == _MAP_FAILED:
            raise _last_error("mremap")
        self.unmap(address, nbytes)

    def write(self, address: int, data: bytes, /) -> None:
        ctypes.memmove(address, data, len(data))

    def read(self, address: int, nbytes: int, /) -> bytes:
        return ctypes.string_at(address, nbytes)


def view(address: int, dtype: torch.dtype, *shape: int) -> Tensor:
    """Mapped memory as a tensor. It must not outlive the operation."""
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype).view(shape)


def prefer_huge_pages(result: Tensor) -> None:
    """Before its first write. A large result costs more in small pages' faults than in copying."""
    if result.nbytes >= 2 * _HUGE_PAGE_BYTES:
        skipped = -result.data_ptr() % mmap.PAGESIZE
        whole_pages = (result.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _libc.madvise(result.data_ptr() + skipped, whole_pages, _MADV_HUGEPAGE)


def _map(address: int | None, nbytes: int, access: int, flags: int, descriptor: int = -1) -> int:
    result: int = _libc.mmap(address, nbytes, access, flags, descriptor, 0)
    if result == _MAP_FAILED:
        raise _last_error(f"mmap of {nbytes:,} bytes")
    return result


def _last_error(call: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"{call}: {os.strerror(code)}")
