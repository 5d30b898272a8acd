"""Runs `headrace serve` for a benchmark."""

import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator

import httpx


@contextlib.contextmanager
def serve(command: list[str]) -> Iterator[httpx.Client]:
    with tempfile.NamedTemporaryFile("r") as log, open(log.name, "w") as sink:
        server = subprocess.Popen([*command, "--port", "0"], stderr=sink)
        try:
            text = ""
            while not (address := re.search(r"(http://127\.0\.0\.1:\d+)\s", text)):
                if server.poll() is not None:
                    raise SystemExit(text + log.read())
                time.sleep(0.1)
                text += log.read()
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(base_url=address[1], timeout=3600, limits=limits, trust_env=False) as client:
                yield client
        finally:
            server.terminate()
            server.wait()
