"""Usage: tidy.py BUILD CACHE FILES... Runs clang-tidy from the project's folder, skipping files known to be clean.

A clean result is remembered under a hash of the tool, its settings, the compiler flags, and the content of the file
and of the project's headers that it includes. The hash leaves out where the project is, so checkouts share results.
"""

import hashlib
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLANG = "clang++-22"
CLANG_TIDY = "clang-tidy-22"
COMMON_HEADERS = ".ci/common_headers.h"


def clang_cuda_command(nvcc_command: list[str]) -> list[str]:
    """The host side of the compilation is enough: it parses device code too."""
    toolkit = Path(nvcc_command[0]).parents[1]
    words = shlex.split(re.sub(r"-isystem[= ]", "-isystem", shlex.join(nvcc_command)))
    return [
        CLANG,
        *("-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version"),
        f"-isystem{toolkit}/include/cccl",
        "-D_CG_CLUSTER_INTRINSICS_AVAILABLE",  # Cooperative groups offers clusters unasked only to nvcc.
        *(word for word in words if word.startswith(("-D", "-I", "-isystem", "-std="))),
    ]


def compile_commands(build: Path) -> dict[str, list[str]]:
    """Maps each source to its compiler and flags, with the project's paths made relative."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        flags = [word.replace(f"{Path.cwd()}/", "") for word in words[: words.index("-o")]]
        file = os.path.relpath(entry["file"])
        commands[file] = clang_cuda_command(flags) if file.endswith(".cu") else flags
    return commands


class Preludes:
    """Precompiles the libraries' headers, whose parsing would take most of the time, once for each set of options."""

    def __init__(self, folder: Path, commands: dict[str, list[str]]) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._flags: dict[tuple[str, ...], list[str]] = {}
        pairs = (pair for command in commands.values() for pair in itertools.pairwise(command))
        self._libraries = [f"-isystem{path}" for path in {path: None for flag, path in pairs if flag == "-isystem"}]

    def flags_for(self, command: list[str]) -> list[str]:
        if command[0] == CLANG:  # A CUDA file, which keeps to the system's libstdc++.
            return []
        options = tuple(word for word in command if word.startswith(("-f", "-m", "-O", "-pthread", "-std=")))
        with self._lock:
            if options not in self._flags:
                libgcc = subprocess.check_output([command[0], "-print-libgcc-file-name"], text=True)
                gcc = f"--gcc-install-dir={Path(libgcc).parent.resolve()}"  # Clang looks only under /usr.
                prelude = str(self._folder / f"{len(self._flags)}.pch")
                source = ["-fpch-instantiate-templates", "-xc++-header", COMMON_HEADERS]
                subprocess.run([CLANG, gcc, *options, *self._libraries, *source, "-o", prelude], check=True)
                self._flags[options] = [gcc, "-include-pch", prelude]
            return self._flags[options]


def fingerprint(file: str, command: list[str], tool: bytes) -> str:
    rule = subprocess.run([*command, "-MM", file], capture_output=True, text=True, check=False).stdout
    inputs = [file, *rule.replace("\\\n", " ").split()[1:]]
    settings = [folder / ".clang-tidy" for folder in Path(file).parents]
    digest = hashlib.sha256(tool + shlex.join([*command, *inputs]).encode())
    for path in [*map(Path, inputs), *filter(Path.exists, settings)]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def is_clean(file: str, command: list[str] | None, tool: bytes, cache: Path, preludes: Preludes) -> bool:
    if command is None:
        print(f"{file}: no target of this build compiles it", flush=True)
        return False
    record = cache / fingerprint(file, command, tool)
    if record.exists():
        return True
    flags = [*command[1:], *preludes.flags_for(command)]
    result = subprocess.run([CLANG_TIDY, "--quiet", file, "--", *flags], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    record.touch()
    return True


def main() -> int:
    build, cache, *files = sys.argv[1:]
    Path(cache).mkdir(parents=True, exist_ok=True)
    commands = compile_commands(Path(build))
    tool = subprocess.check_output([CLANG_TIDY, "--version"]).splitlines()[0]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        preludes = Preludes(Path(folder), commands)
        results = list(pool.map(lambda file: is_clean(file, commands.get(file), tool, Path(cache), preludes), files))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
