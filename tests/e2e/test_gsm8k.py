"""bench/gsm8k.py, with lm_eval's own task on problems that a small model can do: the answer is in the question."""

import json
import re
import subprocess
import sys
from pathlib import Path

import lm_eval

SCRIPT = Path(__file__).parents[2] / "bench/gsm8k.py"
GSM8K = Path(lm_eval.__file__).parent / "tasks/gsm8k/gsm8k.yaml"


def test_a_score_below_the_published_one_fails(real_model, tmp_path):
    def problems(split, answers):
        lines = (json.dumps({"question": f"Say {n}.", "answer": f"#### {answer}"}) for n, answer in answers.items())
        (tmp_path / f"{split}.jsonl").write_text("\n".join(lines))
        return str(tmp_path / f"{split}.jsonl")

    # The last six answers are not what the model will say.
    files = {"train": problems("train", {n: n for n in (7, 31, 4, 58, 12)})}
    files["test"] = problems("test", {n: n if n < 26 else 0 for n in range(20, 32)})
    data = {"dataset_path": "json", "dataset_name": None}
    data["dataset_kwargs"] = {"data_files": files, "cache_dir": str(tmp_path / "cache")}
    (tmp_path / "task.yaml").write_text(json.dumps({"include": str(GSM8K), "task": "say"} | data))

    command = [sys.executable, SCRIPT, real_model, "--task", tmp_path / "task.yaml", "--published", "0.935"]
    result = subprocess.run([*command, "--", "--device", "cpu"], capture_output=True, text=True, check=False)
    assert re.search(r"0\.500 on 12 problems FAILS: published 0\.935, at least 0\.701 needed", result.stdout), result
    assert result.returncode == 1
