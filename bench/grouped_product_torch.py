"""Times PyTorch's grouped products on the expert layers of bench/wide/expert_bench.cc, and prints a Markdown table.

Only the matrix products are timed, on rows that are already sorted by expert and quantised. expert_bench also times the
norm, the router, the sorting, the activation and the sum. On an H100, PyTorch groups products in BF16 and in FP8 with a
scale for each row, and has nothing for block scales or for 4-bit weights.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import functional

TOKEN_COUNTS = [1, 8, 16, 64, 256, 1024, 4096, 8192]
FP8 = torch.float8_e4m3fn

Call = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Layer:
    name: str
    hidden: int
    width: int
    routed: int
    active: int
    ranks: int = 1  # One of them is timed.
    shared_width: int | None = None  # Of a shared expert that stays in BF16. Otherwise it is one more group.
    latent: int | None = None

    @property
    def held(self) -> int:
        return self.routed // self.ranks

    def grouped_shapes(self) -> list[tuple[int, int, int]]:
        groups, channels = self.held + (self.shared_width is None), self.latent or self.hidden
        return [(groups, 2 * self.width, channels), (groups, channels, self.width)]

    def dense_shapes(self) -> list[tuple[int, int]]:
        shared = [(2 * self.shared_width, self.hidden), (self.hidden, self.shared_width)] if self.shared_width else []
        return shared + ([(self.latent, self.hidden), (self.hidden, self.latent)] if self.latent else [])

    def group_ends(self, tokens: int) -> torch.Tensor:
        """Where each group's rows end, under uniform routing."""
        picks = torch.rand(tokens, self.routed, device="cuda").topk(self.active).indices
        counts = picks.flatten().bincount(minlength=self.routed)[: self.held]
        return (counts if self.shared_width else functional.pad(counts, (0, 1), value=tokens)).cumsum(0).int()


LAYERS = [
    Layer("Kimi Linear", 2304, 1024, routed=256, active=8),
    Layer("Qwen3.5-35B", 2048, 512, routed=256, active=8),
    Layer("Qwen3-Next", 2048, 512, routed=512, active=10),
    Layer("Kimi K2", 7168, 2048, routed=384, active=8, ranks=8),
    Layer("Kimi K2.5", 7168, 2048, routed=384, active=8, ranks=8, shared_width=2048),
    Layer("Kimi K3", 7168, 3072, routed=896, active=16, ranks=8, shared_width=6144, latent=3584),
    Layer("Maverick", 5120, 8192, routed=128, active=1, ranks=8, shared_width=8192),
    Layer("Scout", 5120, 8192, routed=16, active=1),
]


def random_values(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def grouped_product(weights: torch.Tensor, ends: torch.Tensor) -> Call:
    rows = random_values(int(ends[-1]), weights.shape[2]).to(weights.dtype)
    if weights.dtype != FP8:
        return partial(torch._grouped_mm, rows, weights.mT, ends)
    scales = torch.ones(len(rows), device="cuda"), torch.ones(weights.shape[:2], device="cuda")
    return partial(torch._scaled_grouped_mm, rows, weights.mT, *scales, ends, out_dtype=torch.bfloat16)


def microseconds(calls: Sequence[Call]) -> float:
    """For all the calls, in a CUDA graph that has run once."""
    graph = torch.cuda.CUDAGraph()
    for call in calls:
        call()  # Libraries set themselves up outside the graph.
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    graph.replay()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def time_layer(layer: Layer, token_counts: Sequence[int]) -> None:
    wide = [random_values(*shape) for shape in layer.grouped_shapes()]
    narrow = [weights.to(FP8) for weights in wide]
    dense = [random_values(*shape) for shape in layer.dense_shapes()]
    for tokens in token_counts:
        # Each repeat picks other experts, which are not in the L2 cache.
        routings = [layer.group_ends(tokens) for _ in range(16 if tokens <= 64 else 2)]
        plain: list[Call] = [partial(functional.linear, random_values(tokens, w.shape[1]), w) for w in dense]
        times = []
        for stacks in wide, narrow:
            calls: list[Call] = []
            for ends in routings:
                calls += plain + [grouped_product(weights, ends) for weights in stacks if ends[-1] > 0]
            times.append(microseconds(calls) / len(routings))
        print(f"| {layer.name} | {tokens} | {times[0]:.1f} | {times[1]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int, nargs="*", default=TOKEN_COUNTS, help="batch sizes")
    token_counts = parser.parse_args().tokens
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]
    print(f"{torch.cuda.get_device_name()}\n\n| Layer | Tokens | BF16, us | FP8, us |\n| --- | ---: | ---: | ---: |")
    for layer in LAYERS:
        time_layer(layer, token_counts)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
