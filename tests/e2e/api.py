"""What the tests of the HTTP API share."""

import json
import shutil
import socket
import time

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
PROMPT = "The miller opens the gate"
MESSAGES = [{"role": "user", "content": "What is a headrace?"}]
END = 2  # <|im_end|> in the tiny checkpoints.
VOCABULARY = 515  # Of the tiny Llama, whose tokenizer has 512.
CONTEXT = 2048

# In float32, a batch changes a logprob too little to change a draw.
FLAGS = ("--device", "cpu", "--dtype", "float32", "--served-model-name", "tiny", "alias")


def copy_with(source, target, files):
    """A copy of a checkpoint. `files` maps names to JSON members to set, or to None to remove the file."""
    shutil.copytree(source, target)
    for name, members in files.items():
        path = target / name
        if members is None:
            path.unlink()
        else:
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | members))
    return target


def refusal(response, status=400):
    """The error of a response that must be a refusal in vLLM's form."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error


def connect(server):
    return socket.create_connection(("127.0.0.1", server.client.base_url.port), timeout=20)


def raw_post(path, **body):
    content = json.dumps(body)
    return f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def wait_until_idle(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    wait_until(lambda: all(server.metric(f"vllm:{gauge}") == 0 for gauge in gauges))
