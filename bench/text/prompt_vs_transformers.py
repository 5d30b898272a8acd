"""Usage: prompt_vs_transformers.py URL TOKENIZER

Times how long a running server takes to render and tokenise an agent's conversation, through /tokenize and with HTTP
and JSON counted, beside `apply_chat_template` in this process. TOKENIZER has the same files as the server's model.
The server is timed on a conversation that is new to it, and on one whose passages it remembers.
"""

import json
import sys
import sysconfig
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
from transformers import PreTrainedTokenizerFast

TOKENS = (25_000, 50_000, 100_000, 200_000)
REPEATS = 7
RESULT_CHARACTERS = 4000
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS: list[Any] = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]


def turn(index: int, file: Path) -> list[dict[str, Any]]:
    """The agent reads the start of a file."""
    call = {"id": f"call{index}", "type": "function", "function": {"name": "read", "arguments": {"path": file.name}}}
    return [
        {"role": "assistant", "content": "", "reasoning_content": f"{file.name} may be next.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": file.read_text(errors="replace")[:RESULT_CHARACTERS]},
    ]


def least_milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def main() -> None:
    url, folder = sys.argv[1:]
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
    client = httpx.Client(base_url=url, trust_env=False)
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Read Python's standard library."}]
    library = Path(sysconfig.get_path("stdlib"))
    files = enumerate(file for file in sorted(library.rglob("*.py")) if "site-packages" not in file.parts)

    def ours(salt: str = "known") -> list[int]:
        body = json.dumps({"messages": messages, "tools": TOOLS, "cache_salt": salt})
        return list(client.post("/tokenize", content=body).raise_for_status().json()["tokens"])

    def ours_anew() -> list[int]:
        return ours(uuid.uuid4().hex)

    def theirs() -> list[int]:
        return list(tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True)["input_ids"])

    print("  tokens           new ms    remembered ms  transformers ms  same ids")
    for wanted in TOKENS:
        while len(ours()) < wanted:
            messages += turn(*next(files))
        times = " ".join(f"{least_milliseconds(work):16.1f}" for work in (ours_anew, ours, theirs))
        print(f"{len(ours()):8} {times}  {ours() == ours_anew() == theirs()}")


if __name__ == "__main__":
    main()
