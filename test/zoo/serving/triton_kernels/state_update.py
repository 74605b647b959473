"""One decoding step of a selective state space model. A slot of -1 marks a padded request."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from ...library.common import (
    INDICES,
    Draw,
    assert_close,
    bounded,
    column_major,
    domain,
    family,
    require,
    require_floats,
    widen,
)


def check(state, x, dt, a, b, c, slots):
    require(state.dim() == 3 and x.dim() == 2, "expected (slots, dim, modes) and (batch, dim)")
    require(0 < state.shape[2] <= 256, "expected 1 to 256 modes")
    require(x.shape == dt.shape and x.shape[1] == state.shape[1], "x or dt does not match")
    require(a.shape == state.shape[1:], "a does not match")
    require(b.shape == c.shape == (len(x), state.shape[2]), "b or c does not match")
    require(all(t.is_floating_point() for t in (state, x, dt, a, b, c)), "expected floats")
    require(slots.shape == x.shape[:1] and slots.dtype in INDICES, "expected a slot per request")
    require(((slots >= -1) & (slots < len(state))).all(), "a slot is out of range")
    used = slots[slots >= 0]
    require(len(used.unique()) == len(used), "a slot is used twice")
    expanded = any(n > 1 and s == 0 for n, s in zip(state.shape, state.stride(), strict=True))
    require(not (expanded and state.numel()), "state must not be expanded")


def values(state, x, dt, a, b, c, slots):
    return bounded(state, x, dt, a, b, c, limit=1e6) and (a <= 0).all()


def reference(state, x, dt, a, b, c, slots):
    check(state, x, dt, a, b, c, slots)
    out, live = x.new_zeros(x.shape), slots >= 0
    x, dt, b, c = (widen(t[live]) for t in (x, dt, b, c))
    step, used = F.softplus(dt)[..., None], slots[live].long()
    new = widen(state[used]) * (step * widen(a)).exp() + step * x[..., None] * b[:, None]
    state[used] = new.to(state.dtype)
    out[live] = (new * c[:, None]).sum(-1).to(out.dtype)
    return out


@triton.jit
def update_kernel(
    S, X, DT, A, B, C, SLOTS, Y, dim, modes, ss, sd, sm, ad, am,
    BUG: tl.constexpr, BD: tl.constexpr, BM: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(dim, BD)
    d = program % tl.cdiv(dim, BD) * BD + tl.arange(0, BD)
    slot = tl.load(SLOTS + row).to(tl.int64)
    live = slot >= 0
    if BUG == "padding_writes":
        slot = tl.maximum(slot, 0)
    x = tl.load(X + row * dim + d, d < dim, other=0).to(tl.float32)
    dt = tl.load(DT + row * dim + d, d < dim, other=0).to(tl.float32)
    if BUG == "softplus_overflows":
        step = tl.log(1 + tl.exp(dt))
    else:
        e = tl.exp(-tl.abs(dt))
        kept = (1 + e) - 1
        ratio = tl.log(1 + e) / tl.where(kept == 0, 1.0, kept)
        step = tl.maximum(dt, 0.0) + e * tl.where(kept == 0, 1.0, ratio)
    y = tl.zeros((BD,), tl.float32)
    for part in range(PARTS):
        m = (part * BM + tl.arange(0, BM)).to(tl.int64)[None, :]
        inside = (d[:, None] < dim) & (m < modes) & (slot >= 0)
        cell = S + slot * ss + d[:, None] * sd + m * sm
        a = tl.load(A + d[:, None] * ad + m * am, inside, other=0).to(tl.float32)
        b = tl.load(B + row * modes + m, m < modes, other=0).to(tl.float32)
        c = tl.load(C + row * modes + m, m < modes, other=0).to(tl.float32)
        old = tl.load(cell, inside, other=0).to(tl.float32)
        new = old * tl.exp(step[:, None] * a) + (step * x)[:, None] * b
        tl.store(cell, new.to(S.dtype.element_ty), inside)
        y += tl.sum(new * c, 1)
    tl.store(Y + row * dim + d, tl.where(live, y, 0.0).to(Y.dtype.element_ty), d < dim)


def make(bug, looped=False):
    def state_update(state, x, dt, a, b, c, slots):
        check(state, x, dt, a, b, c, slots)
        require_floats(state, x, dt, a, b, c)
        out = x.new_zeros(x.shape)
        if not out.numel() or not len(state):
            return out
        if bug == "updates_copy":
            state = state.contiguous()
        dim, modes = a.shape
        block = 16 if looped else triton.next_power_of_2(modes)
        x, dt, b, c, slots = (t.contiguous() for t in (x, dt, b, c, slots))
        update_kernel[(len(x) * triton.cdiv(dim, 32),)](
            state, x, dt, a, b, c, slots, out, dim, modes, *state.stride(), *a.stride(),
            bug, 32, block, triton.cdiv(modes, block),
        )  # fmt: skip
        torch.autograd.graph.increment_version(state)
        return out

    return state_update


def step_of(d, slots, dim, modes, scale=1, layout=torch.clone):
    n = len(slots)
    return (
        layout(d.normal(5, dim, modes)),
        d.normal(n, dim),
        d.normal(n, dim) * scale,
        -d.uniform(dim, modes),
        d.normal(n, modes),
        d.normal(n, modes),
        torch.tensor(slots, device=d.device, dtype=torch.int32),
    )


def samples(device, dtype):
    d = Draw(device, dtype)
    return [step_of(d, [3, 0], 24, 16), step_of(d, [1, 4, 2], 40, 8)]


def sweep(d, n):
    return [step_of(d, [2, -1, 4], n, 3, 60), step_of(d, [-1, 0], 3, n), step_of(d, [], 3, n)]


def with_state(*args, **kwargs):
    """Build a witness that compares the state as well as the output."""

    def run(op, device):
        ours, theirs = (step_of(Draw(where), *args, **kwargs) for where in (device, "cpu"))
        assert_close(op(*ours), reference(*theirs))
        assert_close(ours[0], theirs[0])

    return run


BUGS = {
    "padding_writes": ("mask", with_state([2, -1], 6, 4)),
    "softplus_overflows": ("numerics", with_state([2, 1], 20, 4, scale=100)),
    "updates_copy": ("stride", with_state([2, 1], 6, 4, layout=column_major)),
}
CASES = family(
    "state_update",
    make,
    {"looped": make("", looped=True)},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, values),
    mutates=["state"],
    derivatives=0,
    device="cuda",
)
