"""Hands PyTorch tensors to libheadrace_ops.so, which checks them. The layouts are those of src/ops/python.cc."""

import ctypes
import struct
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_library = ctypes.CDLL(str(Path(__file__).parent / "lib" / "libheadrace_ops.so"))
_library.headrace_python_call.argtypes = [ctypes.c_char_p]
_library.headrace_python_call.restype = ctypes.c_int64
_library.headrace_python_error.restype = ctypes.c_char_p
_library.headrace_python_ring_bytes.argtypes = [ctypes.c_int64]
_library.headrace_python_ring_bytes.restype = ctypes.c_int64

_DECODE, _PREFILL, _PREFILL_WORKSPACE_BYTES, _FLUSH = range(4)
_INVALID_ARGUMENT = -1
_CPU = -1
_MAX_RANK = 5
HEAD_SIZE = 128
_RING_HEADER_FLOATS, _RECORD_FLOATS = 32, 3 * HEAD_SIZE
_TYPES = {
    dtype: code
    for code, dtype in enumerate(
        [torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int64, torch.uint8, torch.bool], start=1
    )
}
_HEADER = struct.Struct("PffB?????h")
# For each rank: name, address, type, device, rank, shape, strides.
_TENSORS = [struct.Struct("32sPBii" + f"{rank}q{8 * (_MAX_RANK - rank)}x" * 2) for rank in range(_MAX_RANK + 1)]


class Scalars(NamedTuple):
    scale: float | None = None
    use_qk_l2norm: bool = True
    beta_is_logit: bool = True
    lower_bound: float | None = None
    disable_state_update: bool = False


def ring_bytes(value_heads: int) -> int:
    return int(_library.headrace_python_ring_bytes(value_heads))


def fill_new_rings(rings: Tensor) -> Tensor:
    """Gives contiguous rings records that change nothing. It copies nothing from the host, so a graph can hold it."""
    heads = rings.zero_().view(-1, ring_bytes(1)).view(torch.float32)
    records = torch.unflatten(heads[:, _RING_HEADER_FLOATS:], 1, (-1, _RECORD_FLOATS))
    records[..., :HEAD_SIZE].fill_(1)  # The decays.
    return rings


def check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name}: is on {tensor.device}, and only cpu and cuda are supported")


def _describe(name: str, tensor: Any) -> bytes:
    check_tensor(name, tensor)
    shape = tensor.shape
    try:
        place = tensor.data_ptr(), _TYPES[tensor.dtype], tensor.get_device()
        return _TENSORS[len(shape)].pack(name.encode(), *place, len(shape), *shape, *tensor.stride())
    except (KeyError, IndexError, RuntimeError):
        raise ValueError(f"{name}: cannot be a {tensor.layout} {tensor.dtype} tensor of shape {list(shape)}") from None


class Call:
    """Collects the arguments of one call, whose tensors the caller keeps alive."""

    def __init__(self, pool: Any, read: Tensor | None, write: Tensor | None, scalars: Scalars) -> None:
        self._described = [_describe("initial_state", pool)]
        self._pool: Tensor = pool
        self._scalars = scalars
        self.add(initial_state_indices=read, output_state_indices=write)

    def add(self, **tensors: Tensor | None) -> None:
        self._described += [_describe(name, tensor) for name, tensor in tensors.items() if tensor is not None]

    def add_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        A_log: Tensor | None,
        a: Tensor,
        dt_bias: Tensor | None,
        b: Tensor,
        cu_seqlens: Tensor | None,
        output: Tensor | None,
        gate_rank: int | None,
    ) -> None:
        self._described += [_describe("q", q), _describe("k", k), _describe("v", v), _describe("a", a)]
        if gate_rank is not None and a.dim() != gate_rank:
            raise ValueError(f"a: expected {gate_rank} dimensions, got shape {list(a.shape)}")
        # Rows that are skipped leave their outputs alone.
        self._output = v.new_zeros(v.shape) if output is None else output
        self.add(b=b, A_log=A_log, dt_bias=dt_bias, cu_seqlens=cu_seqlens, output=self._output)

    def decode(self) -> tuple[Tensor, Tensor]:
        self._run(_DECODE)
        return self._output, self._pool

    def prefill(self) -> tuple[Tensor, Tensor]:
        # PyTorch's allocator orders the reuse of this memory on the current stream.
        workspace = self._pool.new_empty(self._run(_PREFILL_WORKSPACE_BYTES), dtype=torch.uint8)
        self.add(workspace=workspace)
        self._run(_PREFILL)
        return self._output, self._pool

    def flush(self) -> None:
        self._run(_FLUSH)

    def _run(self, function: int) -> int:
        scale, use_qk_l2norm, beta_is_logit, lower_bound, read_only = self._scalars
        for name, number in ("scale", scale), ("lower_bound", lower_bound):
            if number is not None and not isinstance(number, Real):
                raise ValueError(f"{name}: expected a number, got {type(number).__name__}")
        device = self._pool.get_device()
        # torch.cuda.current_stream() takes as long as a launch.
        stream = 0 if device == _CPU else torch._C._cuda_getCurrentRawStream(device)
        flags = scale is not None, lower_bound is not None, use_qk_l2norm, beta_is_logit, read_only
        header = _HEADER.pack(stream, scale or 0, lower_bound or 0, function, *flags, len(self._described))
        result: int = _library.headrace_python_call(header + b"".join(self._described))
        if result < 0:
            message = _library.headrace_python_error().decode()
            raise ValueError(message) if result == _INVALID_ARGUMENT else RuntimeError(message)
        return result
