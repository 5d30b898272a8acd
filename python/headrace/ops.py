"""The gated delta rule over a pool of states, for PyTorch tensors on the CPU or a Hopper GPU.

Tensors are used where they lie. A call runs on the current stream of their device, does not wait for it, and can be
captured in a CUDA graph. It raises ValueError, naming the argument, before it writes anything.

With B x T tokens, H key heads and HV value heads, and K = V = 128:

    q, k           [B, T, H, K]            a        [B, T, HV, K] for KDA, [B, T, HV] for Gated DeltaNet
    v, output      [B, T, HV, V]           b        [B, T, HV]
    initial_state  [slots, HV, V, K]       A_log    [HV]
    indices        [rows]                  dt_bias  one for each of a token's `a`

The functions that advance a state return `(output, initial_state)`. docs/ops.md has the whole contract.
"""

from numbers import Integral
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor

from headrace.ops_library import HEAD_SIZE, Call, Scalars, check_tensor, fill_new_rings, ring_bytes

__all__ = [
    "gated_delta_rule_decode_pretranspose",
    "gated_delta_rule_mtp",
    "gated_delta_rule_prefill",
    "kda_decode",
    "kda_prefill",
    "make_ring",
    "reset_ring",
    "ring_decode",
    "ring_flush",
]

# The rank of `a`.
_PER_HEAD, _PER_CHANNEL = 3, 4


class Options(TypedDict, total=False):
    lower_bound: float | None  # Chooses KDA's bounded gate.
    scale: float | None  # By default K ** -0.5.
    use_qk_l2norm: bool  # By default true.
    beta_is_logit: bool  # By default true.
    cu_seqlens: Tensor | None
    output: Tensor | None
    output_state_indices: Tensor | None
    disable_state_update: bool  # By default false.


class PrefillOptions(Options, total=False):
    has_initial_state: Tensor | None
    snapshot_ends: Tensor | None
    snapshot_indices: Tensor | None
    ring: Tensor | None
    positions: Tensor | None


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    *,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet decoding with FlashInfer's signature: on `state` [B, HV, V, K], or on a pool with indices."""
    if initial_state is None:
        if initial_state_indices is not None or output_state_indices is not None:
            raise ValueError("initial_state: is required with initial_state_indices or output_state_indices")
        if isinstance(state, Tensor) and isinstance(q, Tensor) and q.dim() == 4 and state.shape[:1] != q.shape[:1]:
            raise ValueError(f"state: expected one for each row of q {list(q.shape)}, got {list(state.shape)}")
    elif state is not None:
        raise ValueError("state: must be None with initial_state")
    elif initial_state_indices is None:
        raise ValueError("initial_state_indices: is required with initial_state")
    pool = state if initial_state is None else initial_state
    scalars = Scalars(scale, use_qk_l2norm, disable_state_update=disable_state_update)
    try:
        call = Call(pool, initial_state_indices, output_state_indices, scalars)
        call.add_tokens(q, k, v, A_log, a, dt_bias, b, None, output, _PER_HEAD)
        call.add(intermediate_states_buffer=intermediate_states_buffer)
        return call.decode()
    except ValueError as error:
        if initial_state is None:
            error.args = (str(error).replace("initial_state:", "state:"),)
        raise


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet verification with FlashInfer's signature. As there, it is read-only unless told otherwise."""
    read_only = disable_state_update is None or disable_state_update
    scalars = Scalars(scale, use_qk_l2norm, disable_state_update=read_only)
    call = Call(initial_state, initial_state_indices, output_state_indices, scalars)
    call.add_tokens(q, k, v, A_log, a, dt_bias, b, cu_seqlens, output, _PER_HEAD)
    call.add(intermediate_states_buffer=intermediate_states_buffer, ssm_state_indices=ssm_state_indices)
    return call.decode()


def kda_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor | None,
    A_log: Tensor | None,
    a: Tensor,
    dt_bias: Tensor | None,
    b: Tensor,
    *,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    """KDA for one or a few tokens a row."""
    call = _begin(q, k, v, initial_state, initial_state_indices, A_log, a, dt_bias, b, _PER_CHANNEL, **options)
    call.add(intermediate_states_buffer=intermediate_states_buffer, ssm_state_indices=ssm_state_indices)
    return call.decode()


def make_ring(initial_state: Tensor) -> Tensor:
    """A ring for each slot of a pool. A slot's first row starts from the state that it holds, at any position."""
    check_tensor("initial_state", initial_state)
    if initial_state.shape[2:] != (HEAD_SIZE, HEAD_SIZE):
        raise ValueError(f"initial_state: expected shape [slots, heads, 128, 128], got {list(initial_state.shape)}")
    slots, heads = initial_state.shape[:2]
    return fill_new_rings(initial_state.new_empty(slots, ring_bytes(heads), dtype=torch.uint8))


def reset_ring(ring: Tensor, slot: int) -> None:
    """Makes one slot's ring new again. Call it whenever you store a state in the slot yourself, zeros included."""
    check_tensor("ring", ring)
    head_bytes = ring_bytes(1)
    if ring.dtype != torch.uint8 or ring.dim() != 2 or ring.shape[1] < head_bytes or ring.stride(1) != 1:
        raise ValueError(f"ring: expected one like make_ring's, got {ring.dtype} of shape {list(ring.shape)}")
    if not isinstance(slot, Integral) or not 0 <= slot < len(ring):
        raise ValueError(f"slot: expected an integer from 0 to {len(ring) - 1}, got {slot!r}")
    fill_new_rings(ring[int(slot), : ring.shape[1] // head_bytes * head_bytes])


def ring_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor | None,
    A_log: Tensor | None,
    a: Tensor,
    dt_bias: Tensor | None,
    b: Tensor,
    *,
    ring: Tensor,
    positions: Tensor,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    """KDA or Gated DeltaNet, as the shape of `a` says, for up to 8 tokens a row that can be rolled back.

    Each row continues from its entry in `positions`. To keep n of its tokens, add n to that before the next call.
    """
    if ring is None:
        raise ValueError("ring: is required")
    call = _begin(q, k, v, initial_state, initial_state_indices, A_log, a, dt_bias, b, None, **options)
    call.add(ring=ring, positions=positions)
    return call.decode()


def ring_flush(
    initial_state: Tensor,
    initial_state_indices: Tensor | None,
    *,
    ring: Tensor,
    positions: Tensor,
    output_state_indices: Tensor | None = None,
) -> None:
    """Writes each row's state at its position into the pool, where it can then be read."""
    call = Call(initial_state, initial_state_indices, output_state_indices, Scalars())
    call.add(ring=ring, positions=positions)
    call.flush()


def kda_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor | None,
    A_log: Tensor | None,
    a: Tensor,
    dt_bias: Tensor | None,
    b: Tensor,
    **options: Unpack[PrefillOptions],
) -> tuple[Tensor, Tensor]:
    """KDA in chunks. The state after packed token `snapshot_ends[i] - 1` also goes to slot `snapshot_indices[i]`."""
    return _prefill(q, k, v, initial_state, initial_state_indices, A_log, a, dt_bias, b, _PER_CHANNEL, **options)


def gated_delta_rule_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor | None,
    A_log: Tensor | None,
    a: Tensor,
    dt_bias: Tensor | None,
    b: Tensor,
    **options: Unpack[PrefillOptions],
) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet in chunks, with the options of `kda_prefill`."""
    return _prefill(q, k, v, initial_state, initial_state_indices, A_log, a, dt_bias, b, _PER_HEAD, **options)


def _prefill(
    *arguments: Any,
    has_initial_state: Tensor | None = None,
    snapshot_ends: Tensor | None = None,
    snapshot_indices: Tensor | None = None,
    ring: Tensor | None = None,
    positions: Tensor | None = None,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    call = _begin(*arguments, **options)
    call.add(has_initial_state=has_initial_state, ring=ring, positions=positions)
    call.add(snapshot_ends=snapshot_ends, snapshot_indices=snapshot_indices)
    return call.prefill()


def _begin(
    *arguments: Any,
    lower_bound: float | None = None,
    scale: float | None = None,
    use_qk_l2norm: bool = True,
    beta_is_logit: bool = True,
    cu_seqlens: Tensor | None = None,
    output: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    disable_state_update: bool = False,
) -> Call:
    q, k, v, pool, read, A_log, a, dt_bias, b, gate_rank = arguments
    if lower_bound is not None and gate_rank == _PER_HEAD:
        raise ValueError("lower_bound: belongs to KDA")
    scalars = Scalars(scale, use_qk_l2norm, beta_is_logit, lower_bound, disable_state_update)
    call = Call(pool, read, output_state_indices, scalars)
    call.add_tokens(q, k, v, A_log, a, dt_bias, b, cu_seqlens, output, gate_rank)
    return call
