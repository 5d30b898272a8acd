"""Runs `headrace serve` for a test, and talks to it."""

import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

START_SECONDS = 300  # A model may have to be downloaded.
REQUEST_SECONDS = 120
STOP_SECONDS = 20


def headrace_binary():
    return os.environ["HEADRACE_BIN"]


def run(*words, env=None):
    command = [headrace_binary(), *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=60, env=os.environ | (env or {}), check=False
    )


def failure(*words, status=1, env=None):
    """The log of a `serve` that must not start."""
    result = run("serve", *words, env=env)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert "Ready" not in result.stderr
    return result.stderr


class StartError(Exception):
    """The server did not come up. The message is its log."""


class Server:
    """`with Server(model, "--max-num-seqs", 4) as server:` serves on a free port until the block ends."""

    def __init__(self, model, *flags, env=None, prefix=()):
        """`prefix` is a command that runs the server, such as mpirun."""
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        command = [*prefix, headrace_binary(), "serve", model, "--port", 0, *flags]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | (env or {}),
            )
        try:
            self.url = self._wait_for_address()
        except BaseException:
            self.process.kill()
            self.process.wait()
            self._folder.cleanup()
            raise
        limits = httpx.Limits(max_connections=None)
        self.client = httpx.Client(base_url=self.url, timeout=REQUEST_SECONDS, limits=limits, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        finally:
            self.process.kill()
            if error_type is not None:
                print(self.log())
            self._folder.cleanup()

    def _wait_for_address(self):
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if address := re.search(r"(http://127\.0\.0\.1:\d+)\D", self.log()):
                return address[1]
            time.sleep(0.02)
        raise StartError(f"exit status {self.process.poll()}\n{self.log()}")

    def log(self):
        return self._log.read_text(errors="replace")

    def get(self, path):
        """The JSON of a reply that must succeed. `client` gives raw responses."""
        return _checked(self.client.get(path)).json()

    def post(self, path, **body):
        return _checked(self.client.post(path, json=body)).json()

    def complete(self, prompt, **body):
        return self.post("/v1/completions", prompt=prompt, **body)

    def chat(self, messages, **body):
        return self.post("/v1/chat/completions", messages=messages, **body)

    def stream(self, path, **body):
        """The chunks of a streamed reply, which must end with [DONE]."""
        response = _checked(self.client.post(path, json=body | {"stream": True}))
        *chunks, last = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
        assert last == "[DONE]"
        return [json.loads(chunk) for chunk in chunks]

    def metric(self, name):
        """The sum of a series over its labels."""
        text = _checked(self.client.get("/metrics")).text
        values = re.findall(rf"^{re.escape(name)}(?:\{{.*\}})? (\S+)", text, re.MULTILINE)
        assert values, f"/metrics has no {name}"
        return sum(map(float, values))


def _checked(response):
    assert response.status_code == 200, f"{response.status_code}: {response.text}"
    return response
