import pytest
import torch
from delta_cases import GATES, Case, assert_outputs, assert_same_bits, assert_states
from headrace import ops


@pytest.mark.parametrize("gate", ["channel", "head"])
def test_10000_steps_with_random_acceptance_equal_plain_decoding(device, gate):
    steps, rows, drafts = 10_000, 2, 3
    # With so little decay, an error of one bit stays until the next comparison.
    inputs = Case.random(device, gate, 61 * rows, drafts + 1, 1, 1)
    inputs.dt_bias -= 6
    inputs.b -= 4
    pool = inputs.pool(2 * rows)
    plain, ring = pool[:rows].clone(), ops.make_ring(pool)
    slots, spare = inputs.indices(range(rows)), inputs.indices(range(rows, 2 * rows))
    kept = torch.randint(0, drafts + 2, (steps, rows), device=device)
    positions = torch.cat([torch.zeros_like(kept[:1]), kept.cumsum(0)]).unbind()
    # Plain decoding takes one token at a time, and skips the rows that have rejected it.
    active = [torch.where(kept > token, slots, -1).unbind() for token in range(drafts + 1)]
    windows = [inputs[start : start + rows] for start in range(0, 61 * rows, rows)]
    singles = [[window[:, token : token + 1] for token in range(drafts + 1)] for window in windows]
    output, single_output = torch.empty_like(windows[0].v), torch.empty_like(singles[0][0].v)
    for step, longest in enumerate(kept.amax(1).tolist()):
        windows[step % 61].ring_decode(pool, slots, ring=ring, positions=positions[step], output=output)
        for token in range(longest):
            singles[step % 61][token].decode(plain, active[token][step], output=single_output)
        if step % 250 == 249:
            ops.ring_flush(pool, slots, ring=ring, positions=positions[step + 1], output_state_indices=spare)
            assert_same_bits(pool[rows:], plain)
    ops.ring_flush(pool, slots, ring=ring, positions=positions[-1])
    assert_same_bits(pool[:rows], plain)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(("rows", "key_heads", "heads"), [(3, 1, 2), (9, 8, 16)])
def test_rows_of_varying_lengths_match_fla(device, gate, rows, key_heads, heads):
    pool = Case.random(device, gate, 1, 1, key_heads, heads).pool(rows)
    ring, expected = ops.make_ring(pool), pool.clone()
    positions = torch.zeros(rows, dtype=torch.int32, device=device)
    for _ in range(12 if rows == 3 else 3):
        lengths = torch.randint(1, 9, (rows,))
        starts = [0, *lengths.cumsum(0).tolist()]
        case = Case.random(device, gate, 1, starts[-1], key_heads, heads, decay="mixed")
        output = case.ring_decode(pool, None, ring=ring, positions=positions, cu_seqlens=starts)
        for row, length in enumerate(lengths.tolist()):
            start, kept = starts[row], int(torch.randint(1, length + 1, ()))
            tokens = slice(start, start + length)
            assert_outputs(output[:, tokens], case[:, tokens].reference(expected[[row]])[0])
            expected[[row]] = case[:, start : start + kept].reference(expected[[row]])[1]
            positions[row] += kept
    ops.ring_flush(pool, None, ring=ring, positions=positions)
    assert_states(pool, expected)


def test_plain_decoding_defers_the_write(device):
    case = Case.random(device, "channel", 1, 1)
    pool = case.pool(1)
    before, ring = pool.clone(), ops.make_ring(pool)
    for position in range(8):
        case.ring_decode(pool, None, ring=ring, positions=[position])
    assert_same_bits(pool, before)


@pytest.mark.parametrize("gate", ["channel", "head"])
def test_prefill_forks_and_snapshots_continue_through_the_ring(device, gate):
    case = Case.random(device, gate, 1, 90, 1, 2)
    pool = case.pool(3)
    start, ring = pool[[0]], ops.make_ring(pool).random_(256)
    ops.reset_ring(ring, 0)

    def check(output, first, end):
        assert_outputs(output, case[:, :end].reference(start)[0][:, first:], chunked=True)

    case[:, :4].ring_decode(pool, [0], ring=ring, positions=[0])
    snapshot = {"snapshot_ends": [50], "snapshot_indices": [1]}
    check(case[:, 3:80].prefill(pool, [0], ring=ring, positions=[3], **snapshot), 3, 80)
    check(case[:, 53:57].ring_decode(pool, [1], ring=ring, positions=[53]), 53, 57)
    check(case[:, 80:84].ring_decode(pool, [0], ring=ring, positions=[80]), 80, 84)
    check(case[:, 82:86].ring_decode(pool, [0], ring=ring, positions=[82], output_state_indices=[2]), 82, 86)
    check(case[:, 85:].ring_decode(pool, [2], ring=ring, positions=[85]), 85, 90)
    check(case[:, 83:].ring_decode(pool, [0], ring=ring, positions=[83]), 83, 90)


def assert_continues(case, pool, ring, positions):
    """From the states that the pool holds, a token at a time, as plain decoding does."""
    plain = pool.clone()
    for token in range(case.q.shape[1]):
        step = case[:, token : token + 1]
        assert_same_bits(step.ring_decode(pool, None, ring=ring, positions=positions + token), step.decode(plain, None))
    ops.ring_flush(pool, None, ring=ring, positions=positions + case.q.shape[1])
    assert_same_bits(pool, plain)


@pytest.mark.parametrize("gate", ["channel", "head"])
def test_a_new_ring_continues_a_warm_pool_from_any_position(device, gate):
    case = Case.random(device, gate, 6, 11)
    pool = case.pool(6)
    assert_continues(case, pool, ops.make_ring(pool), case.indices([0, 3, 8, 9, 100, 2**30]))


def test_prefill_through_a_new_ring_starts_at_any_position(device):
    case = Case.random(device, "channel", 2, 20)
    pool = case.pool(2)
    outputs, states = case.reference(pool)
    assert_outputs(case.prefill(pool, None, ring=ops.make_ring(pool), positions=[3, 100]), outputs, chunked=True)
    assert_states(pool, states, chunked=True)


@pytest.mark.parametrize("position", [0, 3, 52, 100])
def test_a_reset_slot_forgets_its_last_sequence_and_no_other_does(device, position):
    case = Case.random(device, "channel", 2, 11)
    pool = case.pool(2)
    ring = ops.make_ring(pool)
    Case.random(device, "channel", 2, 4).ring_decode(pool, None, ring=ring, positions=[50, 50])
    neighbour = ring[1].clone()
    pool[0].normal_()
    ops.reset_ring(ring, 0)
    assert_continues(case[:1], pool[:1], ring, case.indices([position]))
    assert_same_bits(ring[1], neighbour)


def test_prefill_without_an_initial_state_reuses_a_slot(device):
    case = Case.random(device, "channel", 1, 24)
    pool = case.pool(1)
    ring = ops.make_ring(pool)
    case[:, :4].ring_decode(pool, None, ring=ring, positions=[50])
    case[:, :20].prefill(pool, None, ring=ring, positions=[0], has_initial_state=case.indices([False], torch.bool))
    assert_states(pool, case[:, :20].reference(torch.zeros_like(pool))[1], chunked=True)
    assert_continues(case[:, 20:], pool, ring, case.indices([20]))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_wrong_positions_and_rings_stay_within_their_slots():
    case = Case.random("cuda", "channel", 3, 8)
    pool = case.pool(7)
    ring = ops.make_ring(pool).random_(256)
    before = pool[::2].clone(), ring[::2].clone()
    case.ring_decode(pool, [1, 3, 5], ring=ring, positions=[-(2**31), 5, 2**31 - 1])
    assert_same_bits(pool[::2], before[0])
    assert_same_bits(ring[::2], before[1])
