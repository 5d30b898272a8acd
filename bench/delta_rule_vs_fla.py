"""Times `headrace.ops` and FLA side by side on the GPU, and prints Markdown tables.

A time is the mean over replays of one CUDA graph, whose calls go through at least 500 MB of distinct state and inputs.
Inputs are BF16 and state is fp32, with 32 value heads of 128. FLA's first run compiles and tunes for minutes.
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
from fla.ops.kda import chunk_kda
from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd
from headrace import ops

HEADS, SIZE = 32, 128
STATE_BYTES = HEADS * SIZE * SIZE * 4
ROTATED_BYTES = 500e6

# (rows, tokens in each)
DECODE_SHAPES = [(rows, tokens) for tokens in (1, 4) for rows in (1, 3, 8, 17, 64, 100, 256)] + [(17, 3), (64, 8)]
# The lengths of the packed prompts. FLA tunes its kernels on the first shape that it sees.
PREFILL_SHAPES = [[8192], [1024] * 8, [37], [700], [50_000], [1, 3000, 65, 517, 2049], [100] * 64]

FLA_OPTIONS = {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "state_v_first": True}

# Returns the output and the state.
Operation = Callable[..., tuple[torch.Tensor, torch.Tensor]]
Call = Callable[[], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Model:
    name: str
    key_heads: int
    per_channel: bool
    lower_bound: float | None = None


KDA = Model("KDA", 32, per_channel=True)
BOUNDED_KDA = Model("KDA, bounded", 32, per_channel=True, lower_bound=-5.0)
GATED_DELTA_NET = Model("Gated DeltaNet", 16, per_channel=False)


class Inputs:
    def __init__(self, model: Model, rows: int, tokens: int) -> None:
        activations = partial(torch.randn, rows, tokens, dtype=torch.bfloat16, device="cuda")
        gate = (HEADS, SIZE) if model.per_channel else (HEADS,)
        self.model = model
        self.q, self.k = activations(model.key_heads, SIZE), activations(model.key_heads, SIZE)
        self.v, self.a, self.b = activations(HEADS, SIZE), activations(*gate), activations(HEADS)
        self.A_log, self.dt_bias = torch.rand(HEADS, device="cuda"), torch.randn(math.prod(gate), device="cuda") - 3

    def ours(self, function: Operation, pool: torch.Tensor, slots: torch.Tensor, **options: object) -> Call:
        if self.model.lower_bound is not None:
            options["lower_bound"] = self.model.lower_bound
        if "cu_seqlens" not in options:  # Decoding writes to a given output, as FLA's KDA kernel does.
            options["output"] = torch.empty_like(self.v)
        arguments = (self.q, self.k, self.v, pool, slots, self.A_log, self.a, self.dt_bias, self.b)
        return partial(function, *arguments, **options)

    def fla(self, function: Operation, **options: object) -> Call:
        if self.model.lower_bound is not None:
            options |= {"lower_bound": self.model.lower_bound, "safe_gate": True}
        options |= {"q": self.q, "k": self.k, "v": self.v, "g": self.a, "beta": self.b, "scale": SIZE**-0.5}
        return partial(function, A_log=self.A_log, dt_bias=self.dt_bias, **FLA_OPTIONS, **options)


def make_pool(slots: int) -> torch.Tensor:
    return torch.randn(slots, HEADS, SIZE, SIZE, device="cuda")


def numbered(calls: int, *shape: int) -> list[torch.Tensor]:
    """Distinct slots for each call."""
    slots = torch.arange(calls * math.prod(shape), dtype=torch.int32, device="cuda")
    return [part.clone() for part in slots.view(calls, *shape)]


def decode_calls(model: Model, rows: int, tokens: int) -> tuple[list[Call], list[Call], list[Call], torch.Tensor]:
    """FLA's calls, ours with the same effect, ours through the ring, and the positions that the ring reads.

    FLA's KDA kernel stores the state after every token, and its Gated DeltaNet kernel only the last one.
    """
    count = max(2, math.ceil(ROTATED_BYTES / (rows * STATE_BYTES)))
    x = Inputs(model, rows, tokens)
    if model.per_channel:
        pool, columns = make_pool(count * rows * tokens), numbered(count, rows, tokens)
        slots = [each[:, 0].clone() for each in columns]
        fused = partial(x.fla, fused_recurrent_kda_fwd, initial_state=pool, use_gate_in_kernel=True)
        fla = [fused(ssm_state_indices=each, out=torch.empty_like(x.v)) for each in columns]
        scatter = columns if tokens > 1 else [None] * count
        plain = [x.ours(ops.kda_decode, pool, s, ssm_state_indices=c) for s, c in zip(slots, scatter, strict=True)]
    else:
        pool, slots = make_pool(count * rows), numbered(count, rows)
        fused = partial(x.fla, fused_recurrent_gated_delta_rule_fwd, output_final_state=True)
        fla = [fused(initial_state=each) for each in torch.split(pool, rows)]
        plain = [x.ours(ops.gated_delta_rule_mtp, pool, each, disable_state_update=False) for each in slots]
    return fla, plain, *ring_calls(x, pool, slots)


def ring_calls(x: Inputs, pool: torch.Tensor, slots: list[torch.Tensor]) -> tuple[list[Call], torch.Tensor]:
    ring, positions = ops.make_ring(pool), torch.zeros_like(slots[0])
    return [x.ours(ops.ring_decode, pool, each, ring=ring, positions=positions) for each in slots], positions


def prefill_calls(model: Model, lengths: Sequence[int]) -> tuple[list[Call], list[Call]]:
    rows, tokens = len(lengths), sum(lengths)
    count = max(2, math.ceil(ROTATED_BYTES / (rows * STATE_BYTES + tokens * HEADS * SIZE * 4)))
    pool = make_pool(count * rows)
    starts = torch.tensor([0, *accumulate(lengths)], device="cuda")
    theirs = chunk_kda if model.per_channel else chunk_gated_delta_rule
    mine: Operation = ops.kda_prefill if model.per_channel else ops.gated_delta_rule_prefill
    fla, ours = [], []
    for states, slots in zip(torch.split(pool, rows), numbered(count, rows), strict=True):
        x = Inputs(model, 1, tokens)
        options = {"initial_state": states, "output_final_state": True, "use_gate_in_kernel": True}
        fla.append(x.fla(theirs, cu_seqlens=starts, **options))
        ours.append(x.ours(mine, pool, slots, cu_seqlens=starts))
    return fla, ours


def device_microseconds(calls: Sequence[Call], replays: int, between: Callable[[], object] = tuple) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin()
        # Results are kept, or all calls would write to the same cached memory.
        results = [call() for call in calls]
        graph.capture_end()
    spans = []
    for _ in range(replays + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        graph.replay()
        end.record()
        between()
        spans.append((start, end))
    torch.cuda.synchronize()
    del results, graph
    torch.cuda.empty_cache()
    time.sleep(0.03)  # A timing that follows the release of memory at once comes out up to 5% slow.
    return float(sum(start.elapsed_time(end) for start, end in spans[1:]) * 1e3 / replays / len(calls))


def host_microseconds(call: Call, count: int = 50) -> float:
    """What a call costs in Python, without a graph."""
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) * 1e6 / count


def temporary_megabytes(call: Call) -> float:
    """The peak of what a call allocates, less what it returns."""
    torch.cuda.reset_peak_memory_stats()
    result = call()
    temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return temporary / 1e6


def difference(fla: Call, ours: Call, restore: torch.Tensor | None) -> float:
    """Between the two outputs from the same state, as a share of their RMS."""
    saved = None if restore is None else restore.clone()
    expected = fla()[0].float()
    if restore is not None and saved is not None:
        restore.copy_(saved)
    return float((ours()[0].float() - expected).norm() / expected.norm())


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def against(fla: float, ours: float) -> str:
    return f"{ours:.1f} ({fla / ours:.2f}x)"


def time_decode(model: Model, rows: int, tokens: int) -> None:
    fla, plain, ring, positions = decode_calls(model, rows, tokens)
    error = difference(fla[0], plain[0], restore=fla[0]()[1])
    memory = temporary_megabytes(fla[0]), max(temporary_megabytes(plain[0]), temporary_megabytes(ring[0]))
    theirs = device_microseconds(fla, 8)
    # Each step keeps a random number of its tokens. There are enough steps to pay for the ring's write-backs.
    ring_time = device_microseconds(ring, 48, lambda: positions.add_(torch.randint_like(positions, 1, tokens + 1)))
    ours = against(theirs, device_microseconds(plain, 8)), against(theirs, ring_time)
    print_row(f"{model.name}, {rows} x {tokens}", theirs, *ours, *memory, f"{error:.2%}")


def time_prefill(model: Model, lengths: Sequence[int]) -> None:
    fla, ours = prefill_calls(model, lengths)
    error = difference(fla[0], ours[0], restore=None)
    memory = temporary_megabytes(fla[0]), temporary_megabytes(ours[0])
    theirs = device_microseconds(fla, 5)
    shape = f"{len(lengths)} x {lengths[0]}" if len(set(lengths)) == 1 else " + ".join(map(str, lengths))
    print_row(f"{model.name}, {shape}", theirs, against(theirs, device_microseconds(ours, 5)), *memory, f"{error:.2%}")


def decode_table() -> None:
    print_header("Rows x tokens", "FLA, us", "Pool, us", "Ring, us", "FLA, MB", "Ours, MB", "Difference")
    for model in KDA, GATED_DELTA_NET:
        for rows, tokens in DECODE_SHAPES:
            time_decode(model, rows, tokens)


def prefill_table() -> None:
    print_header("Prompts", "FLA, us", "Ours, us", "FLA, MB", "Ours, MB", "Difference")
    for model, shapes in (KDA, PREFILL_SHAPES), (BOUNDED_KDA, PREFILL_SHAPES[:2]), (GATED_DELTA_NET, PREFILL_SHAPES):
        for lengths in shapes:
            time_prefill(model, lengths)


def host_table() -> None:
    print_header("Time in Python", "FLA, us", "Ours, us")
    for model in KDA, GATED_DELTA_NET:
        for name, calls in ("decode", decode_calls(model, 1, 1)[:2]), ("prefill", prefill_calls(model, [8192])):
            print_row(f"{model.name}, {name}", *(host_microseconds(each[0]) for each in calls))


def main() -> None:
    tables = {"decode": decode_table, "prefill": prefill_table, "host": host_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=tables, help="print one table")
    only = parser.parse_args().only
    torch.manual_seed(0)
    print(torch.cuda.get_device_name())
    for table in [tables[only]] if only else tables.values():
        table()


if __name__ == "__main__":
    main()
