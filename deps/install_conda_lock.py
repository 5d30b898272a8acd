"""Usage: install_conda_lock.py LOCK PREFIX. Installs the locked conda-forge packages where there is no micromamba."""

import asyncio
import sys
from pathlib import Path

from rattler import Gateway, MatchSpec, RepoDataRecord, install


async def install_lock(lock: Path, prefix: Path) -> None:
    specs = [MatchSpec(line) for line in lock.read_text().split()]
    answers = await Gateway().query(["conda-forge"], ["linux-64"], specs, recursive=False)
    offered = [record for answer in answers for record in answer]
    records: list[RepoDataRecord] = []
    for spec in specs:
        record = next((record for record in offered if spec.matches(record)), None)
        if record is None:
            sys.exit(f"conda-forge has no package that matches {spec}")
        records.append(record)
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_lock(Path(sys.argv[1]), Path(sys.argv[2])))
