"""Prefill and decode servers, and routers in front of them."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import tempfile

import httpx
from api import COMPLETIONS, wait_until, wait_until_idle

from server import REQUEST_SECONDS

PREFILL_PARAMS = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(
    ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
)


def role(name, ip="127.0.0.1", port=0, **extra):
    """The flag for a role, by default on a free port."""
    config = {"kv_connector": "NixlConnector", "kv_role": name, "kv_ip": ip, "kv_port": port}
    return "--kv-transfer-config", json.dumps(config | {"kv_connector_extra_config": extra})


def offered_at(prefill):
    return re.search(r"Offering caches at (\S+)", prefill.log())[1]


def lease(prefill, path=COMPLETIONS, **body):
    """The first leg of a request. It gives the `kv_transfer_params` for the second."""
    return prefill.post(path, **body | {"max_tokens": 1, "kv_transfer_params": PREFILL_PARAMS})["kv_transfer_params"]


class Proxy:
    """Follows the exchange of llm-d's sidecar, and stands for a Server that completes prompts."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode

    def complete(self, prompt, **body):
        return self.decode.complete(prompt, **body, kv_transfer_params=lease(self.prefill, prompt=prompt, **body))


def computed_tokens(server):
    return server.metric("vllm:prompt_tokens_total") - server.metric("vllm:prompt_tokens_cached_total")


def failures(decode):
    return decode.metric("vllm:nixl_num_failed_transfers_total")


def wait_until_released(*servers):
    for server in servers:
        wait_until(lambda server=server: server.metric("vllm:kv_transfer_leases") == 0)
        wait_until_idle(server)


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def vllm_router(prefill, decode):
    """Gives a client of the router."""
    port, metrics_port = free_ports(2)
    command = [sys.executable, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation", "--disable-retries"]
    command += ["--log-level", "warning"]
    command += ["--prefill", prefill.url, "--decode", decode.url, "--worker-startup-check-interval", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--prometheus-port", str(metrics_port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as router,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=REQUEST_SECONDS, trust_env=False) as client,
    ):

        def is_ready():
            assert router.poll() is None
            with contextlib.suppress(httpx.ConnectError):
                return client.get("/health").is_success

        try:
            wait_until(is_ready)
            yield client
        finally:
            router.kill()
            log.seek(0)
            print(log.read()[-4000:])
