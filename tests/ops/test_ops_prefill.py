from itertools import accumulate, pairwise

import pytest
import torch
from delta_cases import GATES, Case, assert_outputs, assert_same_bits, assert_states

every_gate = pytest.mark.parametrize("gate", GATES)


def check_packed(case, lengths, state_dtype=torch.float32):
    starts = [0, *accumulate(lengths)]
    pool = case.pool(len(lengths), state_dtype)
    before = pool.clone()
    output = case.prefill(pool, None, cu_seqlens=case.indices(starts, torch.int64))
    for row, (start, end) in enumerate(pairwise(starts)):
        outputs, states = case[:, start:end].reference(before[[row]])
        assert_outputs(output[:, start:end], outputs, chunked=True)
        assert_states(pool[[row]], states, chunked=True)


@every_gate
@pytest.mark.parametrize(
    ("lengths", "key_heads", "heads"), [([1], 1, 1), ([37], 16, 32), ([64, 0, 65, 1, 127], 1, 3), ([300, 16], 2, 2)]
)
def test_matches_fla(device, gate, lengths, key_heads, heads):
    check_packed(Case.random(device, gate, 1, sum(lengths), key_heads, heads), lengths)


@every_gate
@pytest.mark.parametrize("decay", ["none", "total", "mixed"])
def test_extreme_decays(device, gate, decay):
    check_packed(Case.random(device, gate, 1, 150, decay=decay), [150])


@every_gate
def test_one_long_prompt_that_forgets_nothing(device, gate):
    tokens = 4100 if device == "cuda" else 1100
    check_packed(Case.random(device, gate, 1, tokens, 1, 1, decay="none"), [tokens])


@every_gate
def test_fp16_tokens_and_bf16_state(device, gate):
    case = Case.random(device, gate, 1, 100, dtype=torch.float16)
    case.dt_bias = case.dt_bias.bfloat16()
    check_packed(case, [70, 30], torch.bfloat16)


@every_gate
def test_keys_that_repeat(device, gate):
    """The hardest case for a chunk's triangular solve."""
    case = Case.random(device, gate, 1, 130, decay="none")
    case.k = case.k[:, :1] + case.k / 8
    case.b += 4
    check_packed(case, [130])


@every_gate
def test_snapshots(device, gate):
    case = Case.random(device, gate, 1, 200, 1, 2)
    pool = case.pool(10)
    before = pool.clone()
    starts, ends, slots = [0, 140, 200], [1, 64, 64, 77, 100, 140, 141, 170, 200], [2, 3, 4, 5, -1, 6, 7, 10, 8]
    output = case.prefill(pool, [0, 1], cu_seqlens=starts, snapshot_ends=ends, snapshot_indices=slots)
    assert_outputs(output[:, :140], case[:, :140].reference(before[[0]])[0], chunked=True)
    for end, slot in [(140, 0), (200, 1), *zip(ends, slots, strict=True)]:
        if 0 <= slot < 10:
            row = int(end > 140)
            assert_states(pool[[slot]], case[:, starts[row] : end].reference(before[[row]])[1], chunked=True)
    assert_same_bits(pool[9], before[9])


@every_gate
def test_a_row_without_initial_state_ignores_its_slot(device, gate):
    case = Case.random(device, gate, 2, 20)
    pool = case.pool(2)
    pool[0] = 0
    outputs, states = case.reference(pool)
    pool[0] = torch.nan
    output = case.prefill(pool, None, has_initial_state=case.indices([False, True], torch.bool))
    assert_outputs(output, outputs, chunked=True)
    assert_states(pool, states, chunked=True)
