"""Each mistake raises an error that begins with the argument's name, and leaves every tensor as it was."""

import pytest
import torch
import torch.nn.functional as F
from delta_cases import Case, assert_same_bits
from headrace import ops


def valid_call(name, device):
    gate = "head" if name in ("mtp", "pretranspose") else "bounded"
    case = Case.random(device, gate, 1 if name == "prefill" else 2, 4, 2, 4)
    pool = case.pool(4)
    arguments = case.arguments(pool, case.indices([0, 1]))
    arguments |= {"output": torch.zeros_like(case.v), "output_state_indices": case.indices([0, 1])}
    ring = {"ring": ops.make_ring(pool), "positions": case.indices([0, 0])}
    function, more = {
        "mtp": (
            ops.gated_delta_rule_mtp,
            {"intermediate_states_buffer": case.pool(8).unflatten(0, (2, 4)), "disable_state_update": False},
        ),
        "pretranspose": (
            ops.gated_delta_rule_decode_pretranspose,
            {"state": case.pool(2), "initial_state": None, "initial_state_indices": None, "output_state_indices": None},
        ),
        "scatter": (ops.kda_decode, {"ssm_state_indices": case.indices([[2, -1, -1, -1], [3, -1, -1, -1]])}),
        "ring": (ops.ring_decode, ring),
        "prefill": (
            ops.kda_prefill,
            {
                **ring,
                "cu_seqlens": case.indices([0, 2, 4]),
                "has_initial_state": case.indices([True, True], torch.bool),
                "snapshot_ends": case.indices([1, 3]),
                "snapshot_indices": case.indices([2, 3]),
            },
        ),
    }[name]
    return function, arguments | more


def assert_refused(function, arguments, name):
    tensors = [each for each in arguments.values() if isinstance(each, torch.Tensor) and not each.is_meta]
    before = [tensor.clone() for tensor in tensors]
    with pytest.raises(ValueError, match=f"^{name}: "):
        function(**arguments)
    for tensor, expected in zip(tensors, before, strict=True):
        assert_same_bits(tensor, expected)


def shifted(tensor):
    """One element past an aligned address."""
    return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)


FOR_ANY_TENSOR = {
    "rank": lambda tensor: tensor[None],
    "type": lambda tensor: tensor.double(),
    "other type": lambda tensor: tensor.to(torch.float32 if not tensor.is_floating_point() else torch.int32),
    "stride": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
    "device": lambda tensor: tensor.to("cpu" if tensor.is_cuda else "meta"),
    "not a tensor": lambda tensor: [0, 1],
}


@pytest.mark.parametrize("call", ["mtp", "pretranspose", "scatter", "ring", "prefill"])
@pytest.mark.parametrize("mistake", FOR_ANY_TENSOR)
def test_every_tensor_is_checked(device, call, mistake):
    function, arguments = valid_call(call, device)
    function(**arguments)
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            continue
        blamed = name
        if mistake == "device" and device == "cuda" and name in ("state", "initial_state"):
            blamed = "q"  # "is on cuda:0, but the state is on cpu"
        assert_refused(function, arguments | {name: FOR_ANY_TENSOR[mistake](value)}, blamed)


@pytest.mark.parametrize(
    ("call", "name", "change"),
    [
        ("mtp", "q", lambda q: q[..., :64]),
        ("mtp", "k", lambda k: k[:, :3]),
        ("mtp", "k", lambda k: k.half()),
        ("mtp", "k", lambda k: k.transpose(0, 1).contiguous().transpose(0, 1)),
        ("mtp", "v", lambda v: v[:, :, :3]),
        ("mtp", "a", lambda a: a[..., None].repeat(1, 1, 1, 128)),
        ("mtp", "b", lambda b: b[:1]),
        ("mtp", "b", lambda _: None),
        ("mtp", "A_log", lambda log_rate: log_rate[:2]),
        ("mtp", "A_log", lambda _: None),
        ("mtp", "dt_bias", lambda bias: bias[:2]),
        ("mtp", "output", lambda output: output[:, :3]),
        ("mtp", "output", lambda output: output[:, :1].expand_as(output)),
        ("mtp", "initial_state", lambda pool: pool[:, :2]),
        ("mtp", "initial_state", lambda pool: pool.mT),
        ("mtp", "initial_state", lambda pool: pool.half()),
        ("mtp", "initial_state", lambda pool: pool[:1].expand_as(pool)),
        ("mtp", "initial_state_indices", lambda slots: slots[:1]),
        ("mtp", "output_state_indices", lambda slots: slots.repeat(2)),
        ("mtp", "intermediate_states_buffer", lambda buffer: buffer[:1]),
        ("mtp", "intermediate_states_buffer", lambda buffer: buffer[:, :3].contiguous()),
        ("mtp", "intermediate_states_buffer", lambda buffer: buffer.repeat(1, 2, 1, 1, 1)[:, :4]),
        ("mtp", "intermediate_states_buffer", lambda buffer: buffer.bfloat16()),
        ("mtp", "cu_seqlens", lambda _: torch.tensor([0, 4, 8])),
        ("mtp", "scale", lambda _: float("nan")),
        ("mtp", "scale", lambda _: "1"),
        ("pretranspose", "state", lambda state: state[:1]),
        ("pretranspose", "state", lambda _: None),
        ("scatter", "a", lambda a: a[..., 0].contiguous()),
        ("scatter", "lower_bound", lambda _: 5),
        ("scatter", "ssm_state_indices", lambda slots: slots[:, :3].contiguous()),
        ("ring", "ring", lambda ring: ring[:3]),
        ("ring", "ring", lambda ring: ring[:, :-16]),
        ("ring", "ring", lambda _: None),
        ("ring", "positions", lambda _: None),
        ("prefill", "snapshot_ends", lambda _: None),
        ("prefill", "snapshot_indices", lambda slots: slots[:1]),
    ],
)
def test_particular_mistakes(device, call, name, change):
    function, arguments = valid_call(call, device)
    assert_refused(function, arguments | {name: change(arguments.get(name))}, name)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *[(name, shifted) for name in ("q", "a", "output", "initial_state")],
        ("initial_state", lambda pool: F.pad(pool.flatten(2), (0, 1))[..., :-1].view(pool.shape)),
    ],
)
def test_only_the_gpu_needs_alignment(device, name, change):
    function, arguments = valid_call("scatter", device)
    del arguments["output_state_indices"]
    changed = arguments | {name: change(arguments[name])}
    if device == "cuda":
        assert_refused(function, changed, name)
    else:
        assert_same_bits(function(**changed)[0].clone(), function(**arguments)[0])


def test_a_bias_needs_no_alignment(device):
    function, arguments = valid_call("scatter", device)
    del arguments["output_state_indices"]
    changed = arguments | {"dt_bias": shifted(arguments["dt_bias"])}
    assert_same_bits(function(**changed)[0].clone(), function(**arguments)[0])


def test_a_state_beside_a_pool(device):
    function, arguments = valid_call("pretranspose", device)
    pool = {"initial_state": arguments["state"].clone(), "initial_state_indices": torch.arange(2, device=device)}
    assert_refused(function, arguments | pool, "state")


def test_a_flush_of_more_rows_than_slots(device):
    pool = torch.randn(2, 1, 128, 128, device=device)
    ring = {"ring": ops.make_ring(pool), "positions": torch.zeros(3, dtype=torch.int32, device=device)}
    assert_refused(ops.ring_flush, {"initial_state": pool, "initial_state_indices": None, **ring}, "initial_state")


@pytest.mark.parametrize("pool", [None, torch.zeros(4), torch.zeros(4, 128, 128), torch.zeros(4, 1, 64, 64)])
def test_a_ring_for_what_is_no_pool(pool):
    assert_refused(ops.make_ring, {"initial_state": pool}, "initial_state")


def test_wrong_resets(device):
    pool = torch.randn(2, 1, 128, 128, device=device)
    ring = ops.make_ring(pool).random_(256)
    for slot in -1, 2, 0.5, None:
        assert_refused(ops.reset_ring, {"ring": ring, "slot": slot}, "slot")
    for wrong in None, pool, ring[0], ring[:, :16]:
        assert_refused(ops.reset_ring, {"ring": wrong, "slot": 0}, "ring")


def test_arguments_that_exclude_each_other(device):
    function, arguments = valid_call("scatter", device)
    buffer = valid_call("mtp", device)[1]["intermediate_states_buffer"]
    assert_refused(function, arguments | {"intermediate_states_buffer": buffer}, "ssm_state_indices")
    assert_refused(function, arguments | {"disable_state_update": True}, "ssm_state_indices")


def test_more_tokens_than_a_ring_holds(device):
    case = Case.random(device, "head", 1, 9)
    pool = case.pool(1)
    ring = {"ring": ops.make_ring(pool), "positions": case.indices([0])}
    assert_refused(ops.ring_decode, case.arguments(pool, None) | ring, "q")


@pytest.mark.parametrize(
    ("name", "values"), [("cu_seqlens", [0, 3, 2]), ("cu_seqlens", [0, 2, 5]), ("snapshot_ends", [3, 1])]
)
def test_the_cpu_also_reads_offsets(name, values):
    function, arguments = valid_call("prefill", "cpu")
    assert_refused(function, arguments | {name: torch.tensor(values)}, name)


@pytest.mark.parametrize(("starts", "ends"), [([0, 2, 4], [0, 3]), ([0, 2, 3], [1, 4]), ([1, 2, 4], [1, 3])])
def test_the_cpu_refuses_a_snapshot_outside_the_rows_unless_it_is_padding(starts, ends):
    function, arguments = valid_call("prefill", "cpu")
    arguments |= {"cu_seqlens": torch.tensor(starts), "snapshot_ends": torch.tensor(ends)}
    assert_refused(function, arguments, "snapshot_ends")
    function(**arguments | {"snapshot_indices": torch.tensor([-1, -1])})


@pytest.mark.parametrize("position", [-1, 1, 49, 59, 2**32 + 50])
def test_the_cpu_refuses_a_position_outside_the_ring(position):
    case = Case.random("cpu", "channel", 2, 4)
    pool = case.pool(2)
    ring = ops.make_ring(pool)
    case.ring_decode(pool, None, ring=ring, positions=[50, 50])
    wrong = {"ring": ring, "positions": torch.tensor([54, position])}
    for function in ops.ring_decode, ops.kda_prefill:
        assert_refused(function, case.arguments(pool, None) | wrong, "positions")
    assert_refused(ops.ring_flush, {"initial_state": pool, "initial_state_indices": None, **wrong}, "positions")
    case.ring_decode(pool, [0, -1], **wrong)  # A skipped row's position is padding.
