"""Writes a random BF16 checkpoint at a model's full size, to measure loading.

    python bench/full_size_checkpoint.py path/to/config.json OUTPUT_FOLDER

Within a shard, tensors with one distribution are overlapping windows on one pool of values, so Kimi-Linear-48B-A3B
takes 2 GB in place of 98. Stacked experts, as in Qwen3.5, save far less. Headrace reads such files; the safetensors
library refuses them. There is no tokenizer, so serve the folder with --skip-tokenizer-init.
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "e2e"))
from layout import Config, Role, Tensor, shards, text_config, write_config_and_index

STAGGER = 1000  # Values between the starts of two windows, so that no two tensors are equal.
PERIOD = (1 << 22) + 15  # A pool repeats after this many values. It is prime, so a tensor's rows all differ.


def value_range(tensor: Tensor, config: Config) -> tuple[float, float]:
    """As in --load-format dummy, the embedding outweighs what the blocks add, which spreads the routing."""
    unit = math.sqrt(3 / tensor.shape[-1])
    match tensor.role:
        case Role.NORM:
            return 0.9, 1.1
        case Role.OFFSET_NORM:
            return -0.1, 0.1
        case Role.DECAY_LOG_RATE:
            return 0, math.log(16)
        case Role.DECAY_BIAS:
            return math.log(1e-3), math.log(1e-1)
        case Role.SELECTION_BIAS:
            return -1e-3, 1e-3
        case Role.OUTPUT | Role.AMPLIFIED_OUTPUT:
            spread = unit * 0.15 / math.sqrt(config["num_hidden_layers"] * config["hidden_size"])
            return -spread, spread
        case _:
            return -unit, unit


def write_shard(path: Path, tensors: list[Tensor], config: Config, generator: np.random.Generator) -> None:
    groups: dict[tuple[tuple[float, float], bool], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[value_range(tensor, config), tensor.is_fp32].append(tensor)

    header: dict[str, Any] = {}
    pools = []
    offset = 0
    for ((low, high), is_fp32), members in groups.items():
        size = max(index * STAGGER + math.prod(tensor.shape) for index, tensor in enumerate(members))
        values = generator.uniform(low, high, min(size, PERIOD)).astype(np.float32)
        pool = np.resize(values if is_fp32 else (values.view(np.uint32) >> 16).astype(np.uint16), size)
        for index, tensor in enumerate(members):
            start = offset + index * STAGGER * pool.itemsize
            header[tensor.name] = {
                "dtype": "F32" if is_fp32 else "BF16",
                "shape": tensor.shape,
                "data_offsets": [start, start + math.prod(tensor.shape) * pool.itemsize],
            }
        pools.append(pool)
        offset += pool.nbytes

    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(pool.data for pool in pools)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="the config.json of a model that Headrace supports")
    parser.add_argument("folder", type=Path, help="a folder that is empty or does not exist")
    arguments = parser.parse_args()
    config, folder = json.loads(arguments.config.read_bytes()), arguments.folder
    if "quantization_config" in text_config(config):
        parser.error("only BF16 is written, so remove quantization_config from the config")
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        parser.error(f"{folder} is not empty")

    files = shards(config)
    write_config_and_index(folder, config, {file: [each.name for each in tensors] for file, tensors in files.items()})
    generator = np.random.default_rng(0)
    for name, tensors in files.items():
        write_shard(folder / name, tensors, text_config(config), generator)


if __name__ == "__main__":
    main()
