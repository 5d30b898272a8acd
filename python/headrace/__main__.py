"""The installed `headrace` command: replaces itself with the native executable inside this package."""

import os
import sys
from pathlib import Path


def main() -> None:
    # Chat templates are rendered by this environment's Python, which has Jinja2.
    os.environ.setdefault("HEADRACE_PYTHON", sys.executable)
    executable = str(Path(__file__).parent / "bin" / "headrace")
    os.execv(executable, [executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
