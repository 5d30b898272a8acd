"""Random inputs for the three gates, and what FLA's references make of them."""

import warnings
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from headrace import ops

with warnings.catch_warnings(action="ignore"):  # That there is no GPU.
    from fla.ops.gated_delta_rule.gate import naive_gdn_gate
    from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
    from fla.ops.kda.gate import naive_kda_gate, naive_kda_lowerbound_gate
    from fla.ops.kda.naive import naive_recurrent_kda

SIZE = 128
GATES = ["channel", "bounded", "head"]
LOWER_BOUND = -5.0

# Errors are shares of the norm of one head's outputs or state. Storing a value errs by half a unit in the last place;
# fp32 arithmetic with fast exponentials adds far less than 1e-4.
ROUNDING = {torch.float32: 1e-4, torch.float16: 2**-11 + 1e-4, torch.bfloat16: 2**-8}
# The GPU's prefill rounds the operands of about four products in a chain to BF16.
CHUNKED = 2.5 * 2**-8


@dataclass
class Case:
    gate: str
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    A_log: torch.Tensor
    dt_bias: torch.Tensor

    @staticmethod
    def random(device, gate, rows, tokens, key_heads=2, heads=2, dtype=torch.bfloat16, decay="usual"):
        def activations(*shape):
            return torch.randn(rows, tokens, *shape, device=device).to(dtype)

        channels = (heads,) if gate == "head" else (heads, SIZE)
        a = activations(*channels)
        dt_bias = torch.randn(channels, device=device).flatten() - 3
        A_log = torch.rand(heads, device=device)
        if decay == "none":
            dt_bias -= 30
        elif decay == "total":
            dt_bias += 100
            A_log += 4
        elif decay == "mixed":  # Rare tokens forget everything, between others that forget nearly nothing.
            a = torch.where(torch.rand_like(a) < 0.05, 300, a - 4)
            A_log += 2
        q, k = activations(key_heads, SIZE), activations(key_heads, SIZE)
        return Case(gate, q, k, activations(heads, SIZE), a, 2 * activations(heads), A_log, dt_bias)

    def map(self, function):
        return replace(self, **{name: function(getattr(self, name)) for name in "qkvab"})

    def __getitem__(self, index):
        return self.map(lambda tensor: tensor[index])

    def pool(self, slots, dtype=torch.float32):
        return torch.randn(slots, self.v.shape[2], SIZE, SIZE, device=self.v.device).to(dtype)

    def indices(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.v.device)

    def arguments(self, pool, slots):
        named = {name: getattr(self, name) for name in ("q", "k", "v", "a", "b", "A_log", "dt_bias")}
        bound = {"lower_bound": LOWER_BOUND} if self.gate == "bounded" else {}
        return {**named, **bound, "initial_state": pool, "initial_state_indices": slots}

    def call(self, function, pool, slots, **options):
        """Lists stand for tensors of indices."""
        arguments = self.arguments(pool, slots) | options
        output, returned = function(**{k: self.indices(v) if isinstance(v, list) else v for k, v in arguments.items()})
        assert returned is pool
        return output

    def decode(self, pool, slots, **options):
        function = ops.gated_delta_rule_mtp if self.gate == "head" else ops.kda_decode
        return self.call(function, pool, slots, **{"disable_state_update": False, **options})

    def prefill(self, pool, slots, **options):
        function = ops.gated_delta_rule_prefill if self.gate == "head" else ops.kda_prefill
        return self.call(function, pool, slots, **options)

    def ring_decode(self, pool, slots, **options):
        return self.call(ops.ring_decode, pool, slots, **options)

    def log_decay(self):
        if self.gate == "bounded":
            return naive_kda_lowerbound_gate(self.a, self.A_log, self.dt_bias, LOWER_BOUND)
        return (naive_gdn_gate if self.gate == "head" else naive_kda_gate)(self.a, self.A_log, self.dt_bias)

    def reference(self, states, *, scale=None, use_qk_l2norm=True, g=None, beta=None):
        """The outputs and final states, in fp32."""
        q, k = (x.float().repeat_interleave(self.v.shape[2] // x.shape[2], dim=2) for x in (self.q, self.k))
        if use_qk_l2norm:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        naive = naive_recurrent_gated_delta_rule if self.gate == "head" else naive_recurrent_kda
        output, final = naive(
            q,
            k,
            self.v.float(),
            g=self.log_decay() if g is None else g,
            beta=F.sigmoid(self.b.float()) if beta is None else beta,
            scale=scale,
            initial_state=states.float().mT,
            output_final_state=True,
        )
        return output, final.mT


def assert_close(actual, expected, dimensions, chunked):
    assert actual.shape == expected.shape
    tolerance = max(ROUNDING[actual.dtype], CHUNKED if chunked and actual.is_cuda else 0)
    error = (actual.float() - expected).norm(dim=dimensions) / (expected.norm(dim=dimensions) + 1e-30)
    assert (error <= tolerance).all(), f"errors {error.flatten().tolist()} against {tolerance}"


def assert_outputs(actual, expected, chunked=False):
    assert_close(actual, expected, (-3, -1), chunked)


def assert_states(actual, expected, chunked=False):
    assert_close(actual, expected, (-2, -1), chunked)


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8))
