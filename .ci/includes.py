"""Usage: includes.py FILES... Checks that the includes of files under src/ point only at the parts beneath theirs."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# What each folder of src/ builds on. It may also include what those build on.
FOUNDATIONS = {
    "core": [],
    "checkpoint": ["core"],
    "delta_rule": ["core"],
    "text": ["core"],
    "grammar": ["text"],
    "blocks": ["delta_rule"],
    "models": ["blocks", "checkpoint"],
    "backend": ["blocks"],
    "ops": ["backend"],
    "ranks": ["backend", "models"],
    "scheduler": ["backend"],
    "engine": ["scheduler"],
    "transfer": ["engine", "models"],
    "server": ["grammar", "ranks", "transfer"],
    "cli": ["server"],
}


def reachable(part: str) -> set[str]:
    return {part}.union(*map(reachable, FOUNDATIONS[part]))


def faults(file: Path) -> Iterator[str]:
    part = file.parts[1]
    if part not in FOUNDATIONS:
        yield f"{file}: add `{part}` to .ci/includes.py"
        return
    for number, line in enumerate(file.read_text().splitlines(), start=1):
        if (include := re.match(r'#include "(\w+)/', line)) and include[1] in FOUNDATIONS.keys() - reachable(part):
            yield f"{file}:{number}: `{part}` must not include `{include[1]}`"


if __name__ == "__main__":
    sys.exit("\n".join(fault for name in sys.argv[1:] for fault in faults(Path(name))) or None)
