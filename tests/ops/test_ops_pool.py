"""What decoding, decoding through a ring and prefill all promise."""

from itertools import pairwise

import pytest
import torch
from delta_cases import SIZE, Case, assert_outputs, assert_same_bits, assert_states
from headrace import ops

STATE = SIZE * SIZE


def through_ring(case, pool, slots, **options):
    """Decodes, then flushes the slots that were written."""
    ring = ops.make_ring(pool)
    positions = torch.zeros(case.q.shape[0], dtype=torch.int32, device=pool.device)
    output = case.ring_decode(pool, slots, ring=ring, positions=positions, **options)
    ops.ring_flush(pool, slots, ring=ring, positions=positions + case.q.shape[1])
    return output


any_path = pytest.mark.parametrize("advance", [Case.decode, Case.prefill, through_ring])
direct_path = pytest.mark.parametrize("advance", [Case.decode, Case.prefill])
both_gates = pytest.mark.parametrize("gate", ["channel", "head"])


@any_path
@both_gates
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("strides", [(3 * STATE + 1000, STATE + 8), (STATE + 8, 6 * STATE)], ids=["padded", "by_head"])
def test_a_strided_pool_equals_a_dense_one_and_nothing_else_changes(device, advance, gate, state_dtype, strides):
    case = Case.random(device, gate, 2, 5, 1, 2)
    memory = torch.randn(17 * STATE, device=device).to(state_dtype)
    expected = memory.clone()

    def pool_in(flat):
        return flat.as_strided((5, 2, SIZE, SIZE), (*strides, SIZE, 1), storage_offset=24)

    slots = case.indices([4, 1])
    dense = pool_in(memory).contiguous()
    assert_same_bits(advance(case, pool_in(memory), slots), advance(case, dense, slots))
    pool_in(expected)[slots] = dense[slots]
    assert_same_bits(memory, expected)


@any_path
@both_gates
def test_tokens_may_be_slices_of_wider_rows(device, advance, gate):
    case = Case.random(device, gate, 3, 5, 1, 2)

    def widened(tensor):
        rows = torch.nn.functional.pad(tensor.flatten(2), (8, 16), value=torch.nan)
        return rows, rows[..., 8:-16].view(tensor.shape)

    dense = case.pool(3)
    pool = dense.clone()
    rows, output = widened(torch.zeros_like(case.v))
    advance(case.map(lambda tensor: widened(tensor)[1]), pool, None, output=output)
    assert_same_bits(rows, widened(advance(case, dense, None))[0])
    assert_same_bits(pool, dense)


@any_path
@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_slots_beyond_32_bits(device, advance, state_dtype, tmp_path):
    case = Case.random(device, "channel", 1, 3, 1, 1)
    stride = 2**30 + STATE  # Slot 4 lies past 2^32 elements. An offset that wrapped would land within `low`.
    size = 4 * stride + STATE
    if device == "cuda":
        memory = torch.empty(size, dtype=state_dtype, device=device)
    else:  # A sparse file takes no memory.
        memory = torch.from_file(str(tmp_path / "pool"), shared=True, size=size, dtype=state_dtype)
    pool = memory.as_strided((5, 1, SIZE, SIZE), (stride, STATE, SIZE, 1))
    low = memory[: 6 * STATE].fill_(7)
    dense = case.pool(1, state_dtype)
    pool[4] = dense[0]
    assert_same_bits(advance(case, pool, case.indices([4])), advance(case, dense, None))
    assert_same_bits(pool[4], dense[0])
    assert (low == 7).all()


@direct_path
@both_gates
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_read_and_write_slots(device, advance, gate, index_dtype):
    far = 2**31 - 1 if index_dtype == torch.int32 else 2**32 + 3
    read = [0, 0, 1, 1, 1, -1, 6, far, -far]
    write = [2, 5, -1, 6, far, 3, 3, 4, 4]
    case = Case.random(device, gate, len(read), 3)
    memory = case.pool(8)
    pool, expected = memory[1:7], memory.clone()
    outputs, states = case[:5].reference(pool[read[:5]])
    output = torch.full_like(case.v, 7)
    read, write = case.indices(read, index_dtype), case.indices(write, index_dtype)
    advance(case, pool, read, output_state_indices=write, output=output)
    assert_outputs(output[:5], outputs, chunked=advance is Case.prefill)
    assert (output[5:] == 7).all()
    assert_states(pool[[2, 5]], states[:2], chunked=advance is Case.prefill)
    expected[1:7][[2, 5]] = pool[[2, 5]]
    assert_same_bits(memory, expected)


@any_path
def test_skipped_rows_of_a_new_output_are_zero(device, advance):
    case = Case.random(device, "head", 3, 2)
    output = advance(case, case.pool(1), case.indices([-1, 0, 1]))
    assert output.flatten(1).any(1).tolist() == [False, True, False]


@direct_path
def test_read_only(device, advance):
    case = Case.random(device, "bounded", 2, 3)
    pool = case.pool(2)
    before = pool.clone()
    output = advance(case, pool, None, disable_state_update=True)
    assert_same_bits(pool, before)
    assert_same_bits(output, advance(case, pool, None))


@any_path
def test_prepared_gates_and_keys(device, advance):
    case = Case.random(device, "channel", 2, 6)
    case.a, case.b, case.k = case.log_decay().bfloat16(), case.b.sigmoid(), case.k / 12
    pool = case.pool(2)
    options = {"scale": 0.5, "use_qk_l2norm": False}
    outputs, states = case.reference(pool, g=case.a, beta=case.b, **options)
    output = advance(case, pool, None, A_log=None, dt_bias=None, beta_is_logit=False, **options)
    assert_outputs(output, outputs, chunked=advance is Case.prefill)
    assert_states(pool, states, chunked=advance is Case.prefill)


@any_path
@pytest.mark.parametrize(("rows", "tokens"), [(0, 3), (2, 0)])
def test_no_tokens(device, advance, rows, tokens):
    case = Case.random(device, "channel", rows, tokens)
    pool = case.pool(2)
    before = pool.clone()
    assert advance(case, pool, None).shape == case.v.shape
    assert_same_bits(pool, before)


@direct_path
def test_a_row_of_nans_leaves_its_neighbours_alone(device, advance):
    starts = [0, 5, 9, 20]
    case = Case.random(device, "channel", 1, starts[-1])
    clean = case.pool(3)
    pool = clean.clone()
    expected = advance(case, clean, None, cu_seqlens=starts)
    case[:, 5:9].map(lambda tensor: tensor.fill_(torch.nan))
    output = advance(case, pool, None, cu_seqlens=starts)
    for row, (start, end) in list(enumerate(pairwise(starts)))[::2]:
        assert_same_bits(output[:, start:end], expected[:, start:end])
        assert_same_bits(pool[row], clean[row])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnTheGpu:
    @any_path
    @both_gates
    def test_a_graph_reads_its_tensors_when_replayed(self, advance, gate):
        case = Case.random("cuda", gate, 2, 4)
        pool, slots = case.pool(4), case.indices([0, 1])
        expected = pool.clone()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):  # Fails if a call leaves the current stream, or waits for it.
            advance(case, pool, slots)
            output = advance(case, pool, slots)
        for values in [3, 1], [-1, 3]:
            slots.copy_(case.indices(values))
            case.v.normal_()
            graph.replay()
            advance(case, expected, slots)
            assert_same_bits(output, advance(case, expected, slots))
            assert_same_bits(pool, expected)

    @direct_path
    @pytest.mark.parametrize("starts", [[-70, 10, 500], [150, 0, 150], [2**31 - 1, -(2**31), 100]])
    def test_wrong_offsets_stay_within_the_tensors(self, advance, starts):
        case = Case.random("cuda", "channel", 1, 150)
        memory = case.pool(4)
        before = memory.clone()
        outputs = case.v.new_full((3, *case.v.shape[1:]), 7)
        advance(case, memory[1:3], None, cu_seqlens=starts, output=outputs[1:2])
        assert (outputs[::2] == 7).all()
        assert_same_bits(memory[::3], before[::3])
