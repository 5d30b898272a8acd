"""lm_eval scores a served model as it scores the same model through transformers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from server import Server

CONCURRENT = 280
METRICS = {"count_on": "exact_match,none", "plural": "acc,none"}

NOUNS = """ant apple ball bed bird boat book box bus car cat chair child city cow cup day dog door duck egg eye fish
flag foot fox girl goat goose hand hat horse house key king knife lady lake lamp leaf lion man map mill moon mouse
nose ox pen person pig river road rock sheep ship shoe star stone table tooth town tree wall wheel wife wolf woman
word year"""
IRREGULAR = {"box": "boxes", "bus": "buses", "child": "children", "city": "cities", "fish": "fish", "foot": "feet"}
IRREGULAR |= {"fox": "foxes", "goose": "geese", "knife": "knives", "lady": "ladies", "leaf": "leaves", "man": "men"}
IRREGULAR |= {"mouse": "mice", "ox": "oxen", "person": "people", "sheep": "sheep", "tooth": "teeth", "wife": "wives"}
IRREGULAR |= {"wolf": "wolves", "woman": "women"}


def count_on_task():
    """Generation: the next term of a series."""
    documents = [
        {"text": f"{start},{start + step},{start + 2 * step},", "answer": str(start + 3 * step)}
        for start in range(1, 41)
        for step in range(1, 8)
    ]
    return documents, {
        "output_type": "generate_until",
        "generation_kwargs": {"until": [",", "\n"], "max_gen_toks": 3, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    }


def plural_task():
    """Likelihood: the plural among three other forms."""
    documents = []
    for noun in NOUNS.split():
        plural = IRREGULAR.get(noun, f"{noun}s")
        wrong = [form for form in (noun, f"{noun}s", f"{noun}ed", f"{noun}ing") if form != plural]
        documents.append({"text": f"One {noun}, two", "choices": [plural, *wrong[:3]], "answer": 0})
    return documents, {"output_type": "multiple_choice", "doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for name, (documents, settings) in {"count_on": count_on_task(), "plural": plural_task()}.items():
        data = folder / f"{name}.jsonl"
        data.write_text("\n".join(map(json.dumps, documents)))
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
            "test_split": "test",
            "doc_to_text": "text",
            "doc_to_target": "answer",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(task | settings))
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lambda **arguments: lm_eval.simple_evaluate(task_manager=manager, bootstrap_iters=0, **arguments)


@pytest.fixture(scope="module")
def expected(real_model, evaluate):
    arguments = f"pretrained={real_model},dtype=float32"
    return evaluate(model="hf", model_args=arguments, device="cpu", batch_size=64, tasks=list(METRICS))


@pytest.fixture(scope="module")
def server(real_model):
    with Server(real_model, "--device", "cpu", "--dtype", "float32") as server:
        yield server


def responses(results, task):
    return [response for sample in results["samples"][task] for response in sample["filtered_resps"]]


@pytest.mark.parametrize(
    ("task", "extra"),
    [("count_on", ""), ("count_on", ",tokenized_requests=False,tokenizer_backend=None"), ("plural", "")],
    ids=["generation", "generation_from_text", "likelihood"],
)
def test_agrees_with_the_hf_back_end(real_model, server, evaluate, expected, task, extra):
    arguments = f"model={real_model},base_url={server.url}/v1/completions,num_concurrent={CONCURRENT},max_retries=1"
    results = evaluate(model="local-completions", model_args=arguments + extra, tasks=[task])

    ours, theirs = responses(results, task), responses(expected, task)
    assert len(ours) >= CONCURRENT
    if task == "plural":
        assert [logprob for logprob, _ in ours] == pytest.approx([logprob for logprob, _ in theirs], abs=2e-3)
        assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    else:
        assert ours == theirs
    score = results["results"][task][METRICS[task]]
    print(f"{task}: {score:.3f}")
    assert 0 < score == expected["results"][task][METRICS[task]]
