"""Two hosts on one machine: network namespaces that are joined by a link, and by nothing else."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import uuid
from dataclasses import dataclass

import pytest

CLONE_NEWNET = 0x40000000
LINK = "link0"


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@dataclass
class Host:
    name: str
    address: str

    @contextlib.contextmanager
    def entered(self):
        """The sockets, threads and processes that this thread makes meanwhile belong to the host."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as away:
            _enter(away)
            try:
                yield
            finally:
                _enter(home)

    def unplug(self):
        """Packets vanish from now on, and the other host is not told."""
        ip("-n", self.name, "address", "flush", "dev", LINK)


@contextlib.contextmanager
def two_hosts():
    """Skips the test where namespaces are not permitted."""
    near, far = (Host(f"headrace-{uuid.uuid4().hex[:8]}", f"192.0.2.{number}") for number in (1, 2))
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    with contextlib.ExitStack() as cleanup:
        try:
            for host in (near, far):
                ip("netns", "add", host.name)
                cleanup.callback(ip, "netns", "delete", host.name)
            ip("link", "add", LINK, "netns", near.name, "type", "veth", "peer", "name", LINK, "netns", far.name)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for host in (near, far):
            ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", LINK)
            for device in ("lo", LINK):
                ip("-n", host.name, "link", "set", device, "up")
        yield near, far
