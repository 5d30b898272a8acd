import inspect

import pytest
import torch
from delta_cases import GATES, Case, assert_outputs, assert_same_bits, assert_states
from headrace import ops

every_gate = pytest.mark.parametrize("gate", GATES)


@every_gate
@pytest.mark.parametrize(
    ("rows", "tokens", "key_heads", "heads"),
    [(1, 1, 1, 1), (1, 4, 32, 32), (3, 2, 2, 6), (17, 1, 2, 4), (5, 8, 1, 4), (2, 19, 3, 3), (40, 3, 4, 8)],
)
def test_matches_fla(device, gate, rows, tokens, key_heads, heads):
    case = Case.random(device, gate, rows, tokens, key_heads, heads)
    pool = case.pool(rows + 2)
    slots = torch.randperm(rows + 2, device=device)[:rows]
    outputs, states = case.reference(pool[slots])
    assert_outputs(case.decode(pool, slots), outputs)
    assert_states(pool[slots], states)


@every_gate
@pytest.mark.parametrize("decay", ["none", "total", "mixed"])
def test_extreme_decays(device, gate, decay):
    case = Case.random(device, gate, 2, 8, decay=decay)
    pool = case.pool(2)
    outputs, states = case.reference(pool)
    assert_outputs(case.decode(pool, None), outputs)
    assert_states(pool, states)


@every_gate
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_state_after_each_token_is_kept_by_row(device, gate, dtype, state_dtype):
    case = Case.random(device, gate, 2, 3, 1, 2, dtype)
    case.dt_bias = case.dt_bias.to(state_dtype)
    pool = case.pool(6, state_dtype)
    before = pool.clone()
    buffer = pool.new_full((3, 4, *pool.shape[1:]), 7)
    output = case.decode(pool, [5, 5], intermediate_states_buffer=buffer, disable_state_update=True)
    assert_same_bits(pool, before)
    assert_outputs(output, case.reference(pool[[5, 5]])[0])
    for token in range(3):
        assert_states(buffer[:2, token], case[:, : token + 1].reference(pool[[5, 5]])[1])
    assert (buffer[2] == 7).all() and (buffer[:, 3] == 7).all()


@every_gate
def test_state_after_each_token_is_scattered_to_slots(device, gate):
    case = Case.random(device, gate, 2, 3)
    pool = case.pool(7)
    before = pool.clone()
    case.decode(pool, [0, 1], ssm_state_indices=[[2, -1, 4], [5, 3, 99]])
    for slot, row, tokens in (2, 0, 1), (4, 0, 3), (5, 1, 1), (3, 1, 2):
        assert_states(pool[[slot]], case[row : row + 1, :tokens].reference(before[[row]])[1])
    assert_same_bits(pool[[0, 1, 6]], before[[0, 1, 6]])


@every_gate
def test_rows_of_varying_lengths(device, gate):
    starts = [0, 3, 3, 4, 15, 23]
    case = Case.random(device, gate, 1, starts[-1], 1, 2)
    pool = case.pool(5)
    before = pool.clone()
    output = case.decode(pool, None, cu_seqlens=starts)
    assert_same_bits(pool[1], before[1])
    for row in 0, 2, 3, 4:
        tokens = slice(starts[row], starts[row + 1])
        outputs, states = case[:, tokens].reference(before[[row]])
        assert_outputs(output[:, tokens], outputs)
        assert_states(pool[[row]], states)


def test_fp32_tokens_on_the_cpu():
    case = Case.random("cpu", "channel", 2, 3, dtype=torch.float32)
    case.dt_bias = case.dt_bias.view(2, -1)
    pool = case.pool(2)
    outputs, _ = case.reference(pool)
    assert_outputs(case.decode(pool, None), outputs)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 3])
def test_pretranspose_on_dense_state_and_on_a_pool(device, state_dtype, tokens):
    case = Case.random(device, "head", 2, tokens, 2, 4)
    pool = case.pool(4, state_dtype)
    before, state = pool.clone(), pool[[3, 1]]
    outputs, states = case.reference(state)
    gate = case.A_log, case.a, case.dt_bias, case.b

    output, returned = ops.gated_delta_rule_decode_pretranspose(case.q, case.k, case.v, state, *gate)
    assert returned is state
    assert_outputs(output, outputs)
    assert_states(state, states)

    given = torch.empty_like(output)
    function = ops.gated_delta_rule_decode_pretranspose
    assert case.call(function, pool, [3, 1], state=None, output=given, output_state_indices=[0, 2]) is given
    assert_same_bits(given, output)
    assert_same_bits(pool, torch.stack([state[0], before[1], state[1], before[3]]))


def test_mtp_is_read_only_by_default(device):
    case = Case.random(device, "head", 2, 2)
    pool = case.pool(2)
    before = pool.clone()
    assert_outputs(case.call(ops.gated_delta_rule_mtp, pool, [0, 1]), case.reference(before)[0])
    assert_same_bits(pool, before)


def test_positional_arguments_are_in_flashinfers_order():
    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)

    assert positional(ops.gated_delta_rule_mtp) == (
        "q k v initial_state initial_state_indices A_log a dt_bias b scale output intermediate_states_buffer "
        "ssm_state_indices disable_state_update use_qk_l2norm output_state_indices"
    )
    assert positional(ops.gated_delta_rule_decode_pretranspose) == (
        "q k v state A_log a dt_bias b scale output use_qk_l2norm initial_state initial_state_indices "
        "output_state_indices"
    )
