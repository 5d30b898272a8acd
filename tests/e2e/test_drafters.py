"""Each drafter's logprobs and confidences match its oracle's. A wrong drafter would otherwise only be slow."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from agreement import LARGEST_FP32_ERROR, judge, random_prompts
from configs import TOKENIZER_SIZE
from drafter_oracle import drafter_oracle
from drafters import DRAFTERS, Mtp, write_drafter
from transformers import DeepseekV3ForCausalLM, GenerationConfig
from transformers.generation.candidate_generator import MTPCandidateGenerator

from server import headrace_binary

# The probe prefills in chunks of 48, and its decoding crosses the edges of pages and of windows.
PROMPT_LENGTHS = {"cpu": [49, 1, 110], "cuda": [49, 1, 2, 3, 16, 17, 47, 48, 60, 63, 64, 65, 96, 110, 128, 200]}
CHAIN_DRAFTS, BLOCK_DRAFTS = 3, 7
QUANTISED_WHILE_LOADING = ("mtp_qwen3_5", "eagle3_mla", "dspark_specforge")


def cases():
    for name in DRAFTERS:
        yield name, "cpu", "fp32"
        for precision in ("bf16", "fp8") if name in QUANTISED_WHILE_LOADING else ("bf16",):
            yield name, "cpu", precision
            yield pytest.param(name, "cuda", precision, marks=pytest.mark.cuda)


def probe(target, drafter, device, precision, drafts, prompts):
    """For each prompt, its `tokens` in the end and the `proposals` that were made on the way."""
    program = Path(headrace_binary()).parent.parent / "tests" / "draft_probe"
    lines = "".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts)
    command = [program, target, drafter, device, precision, str(drafts)]
    return json.loads(subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True).stdout)


def reported(sequences):
    drafts = [draft for sequence in sequences for proposal in sequence["proposals"] for draft in proposal["drafts"]]
    confidences = torch.tensor([draft["confidence"] for draft in drafts], dtype=torch.float64)
    return torch.tensor([draft["logprobs"] for draft in drafts]), confidences.logit().float()


@torch.inference_mode()
def expected(oracle, target, precision, sequences, device):
    """Like `reported`, if the drafter is made to draw the same drafts."""
    logprobs, ratings = [], []
    for sequence in sequences:
        proposals = [proposal for proposal in sequence["proposals"] if proposal["drafts"]]
        drawn = [torch.tensor([draft["tokens"][0] for draft in proposal["drafts"]]) for proposal in proposals]
        drafts = torch.nn.utils.rnn.pad_sequence(drawn, batch_first=True).to(device)
        anchors = torch.tensor([proposal["anchor"] for proposal in proposals], device=device)
        tokens = torch.tensor(sequence["tokens"], device=device)
        logits, rating = oracle.predict(precision, target.models[precision], tokens, anchors, drafts)
        table = logits.log_softmax(-1).cpu()
        for index, proposal in enumerate(proposals):
            logprobs += [table[index, depth, draft["tokens"]] for depth, draft in enumerate(proposal["drafts"])]
            ratings += [] if rating is None else rating[index, : len(proposal["drafts"])].tolist()
    return torch.stack(logprobs), torch.tensor(ratings)


@pytest.mark.parametrize(("name", "device", "precision"), list(cases()))
def test_drafts_match_the_oracle(tiny_checkpoint, oracles, tmp_path, name, device, precision):
    drafter = DRAFTERS[name]
    target = tiny_checkpoint(drafter.target)
    folder = target if isinstance(drafter, Mtp) else write_drafter(tmp_path, drafter)
    most = BLOCK_DRAFTS if drafter.method == "dflash" else CHAIN_DRAFTS
    prompts = random_prompts(PROMPT_LENGTHS[device], TOKENIZER_SIZE, seed=1)
    sequences = probe(target, folder, device, precision, most, prompts)
    accepted = {proposal["accepted_before"] for sequence in sequences for proposal in sequence["proposals"]}
    assert len(accepted) >= 3, "the drafter must catch up after runs of several lengths"

    oracle = drafter_oracle(drafter, folder, device)
    bound = "fp8" if precision == "bf16" and drafter.target.endswith("fp8") else precision
    truth = expected(oracle, oracles(drafter.target, device), "fp32", sequences, device)
    rounded = truth if bound == "fp32" else expected(oracle, oracles(drafter.target, device), bound, sequences, device)
    for what, ours, exact, theirs in zip(("logprobs", "confidences"), reported(sequences), truth, rounded, strict=True):
        if exact.numel() == 0:
            assert ours.isposinf().all(), "without a confidence head, every draft is certain"
            continue
        passed, figures = judge(bound, ours - exact, theirs - exact)
        line = f"{name} {device} {precision}: {ours.numel()} {what}, largest error {(ours - exact).abs().max():.2g}"
        print(line + figures)
        assert passed, line + figures


@torch.inference_mode()
def test_deepseeks_first_drafts_match_those_of_transformers(tiny_checkpoint):
    """transformers reads the head from the checkpoint and feeds it by itself, but makes only one draft with it."""
    folder = tiny_checkpoint("deepseek_v3")
    model = DeepseekV3ForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]  # Not 61.
    prompts = random_prompts([1, 49, 110], TOKENIZER_SIZE, seed=1)
    for sequence in probe(folder, folder, "cpu", "fp32", 1, prompts):
        proposal = sequence["proposals"][-2]
        tokens = torch.tensor([sequence["tokens"][: proposal["anchor"] + 1]])
        head = MTPCandidateGenerator(model, GenerationConfig(), {})
        places = {"position_ids": torch.arange(tokens.shape[1])[None], "attention_mask": torch.ones_like(tokens)}
        outputs = model(tokens[:, :-1], **head.model_kwargs_overrides)
        _, logits = head.get_candidates(tokens, places, outputs, is_first_iteration=False, n_last_matches=0)
        (draft,) = proposal["drafts"]
        theirs = logits[0, 0].log_softmax(-1)[draft["tokens"]]
        assert draft["logprobs"] == pytest.approx(theirs.tolist(), abs=LARGEST_FP32_ERROR)
