"""What tests of several ranks share: a server's processes, and a mishap amid a request."""

import collections
import contextlib
import json
import os
import re
import time
from pathlib import Path

from api import COMPLETIONS, wait_until

RANK_TIMEOUT = 3
PROMPT = [5, 6, 7]
REQUEST = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


def read(process, file):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/{file}").read_text(errors="replace")
    return ""


class Job:
    """All processes that descend from one server, which are known by their folder for temporary files."""

    def __init__(self, folder):
        self.folder = folder
        self.env = {"TMPDIR": str(folder)}

    def processes(self):
        mark = f"TMPDIR={self.folder}"
        return [
            int(name) for name in os.listdir("/proc") if name.isdigit() and mark in read(name, "environ").split("\0")
        ]

    def rank(self, number):
        """A leader that has started the others got no number from mpirun."""
        ranks = {
            int((re.findall(r"OMPI_COMM_WORLD_RANK=(\d+)", read(process, "environ")) or [0])[0]): process
            for process in self.processes()
            if read(process, "comm") == "headrace\n"
        }
        return ranks[number]

    @contextlib.contextmanager
    def leaving_nothing(self):
        shared = {path for process in self.processes() for path in re.findall(r"/dev/shm/\S+", read(process, "maps"))}
        yield
        wait_until(lambda: not self.processes())
        assert not [path for path in shared if os.path.exists(path)]
        assert not list(self.folder.iterdir())


def open_addresses(job):
    """Of the job's TCP and UDP sockets, in the hexadecimal form of /proc."""
    owned = set()
    for process in job.processes():
        for descriptor in Path(f"/proc/{process}/fd").iterdir():
            with contextlib.suppress(OSError):
                owned.add(str(descriptor.readlink()))
    tables = [read("self", f"net/{protocol}") for protocol in ("tcp", "tcp6", "udp", "udp6")]
    sockets = [line.split() for table in tables for line in table.splitlines()[1:]]
    return [fields[1].split(":")[0] for fields in sockets if f"socket:[{fields[9]}]" in owned]


def error_after(mishap, server):
    """Lets it happen amid a long stream, which must end with an error, soon, and must be right until then."""
    expected = server.complete(PROMPT, **REQUEST)["choices"][0]["token_ids"]
    body = REQUEST | {"prompt": [PROMPT] * 1000, "stream": True}
    with server.client.stream("POST", COMPLETIONS, json=body) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
        first = [next(events) for _ in range(10)]
        mishap()
        start = time.monotonic()
        *chunks, last, done = first + list(events)
    assert time.monotonic() - start < RANK_TIMEOUT + 10
    texts = collections.defaultdict(list)
    for chunk in chunks:
        for choice in json.loads(chunk)["choices"]:
            texts[choice["index"]] += choice["token_ids"]
    assert all(text == expected[: len(text)] for text in texts.values())
    error = json.loads(last)["error"]
    assert (error["code"], done) == (503, "[DONE]")
    return error["message"]
