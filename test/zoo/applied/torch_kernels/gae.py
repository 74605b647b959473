"""Generalized advantage estimation over rollouts in which episodes may end."""

import torch

from zoo.library.common import Draw, bounded, domain, family, require, widen, witness

CHUNK = 64


def check(rewards, values, done, gamma, lam):
    require(rewards.dim() == 2 and min(rewards.shape) > 0, "expected (envs, steps)")
    require(rewards.is_floating_point() and values.dtype == rewards.dtype, "bad dtypes")
    require(values.shape == (len(rewards), rewards.shape[1] + 1), "expected one more value")
    require(done.shape == rewards.shape and done.dtype == torch.bool, "bad done flags")
    require(0 <= gamma <= 1 and 0 <= lam <= 1, "discount out of range")


def td_errors(rewards, values, done, gamma):
    wide = widen(values)
    return widen(rewards) + gamma * wide[:, 1:] * ~done - wide[:, :-1]


def reference(rewards, values, done, gamma, lam):
    check(rewards, values, done, gamma, lam)
    errors = td_errors(rewards, values, done, gamma)
    running, columns = torch.zeros_like(errors[:, 0]), []
    for step in reversed(range(rewards.shape[1])):
        running = errors[:, step] + gamma * lam * running * ~done[:, step]
        columns.append(running)
    return torch.stack(columns[::-1], 1).to(rewards.dtype)


def make(bug):
    def advantages(rewards, values, done, gamma, lam):
        check(rewards, values, done, gamma, lam)
        errors, decay = td_errors(rewards, values, done, gamma), gamma * lam
        if bug == "narrow_decay":
            decay = rewards.new_tensor(decay).item()
        result, carry = torch.empty_like(errors), torch.zeros_like(errors[:, :1])
        for start in reversed(range(0, rewards.shape[1], CHUNK)):
            part = slice(start, start + CHUNK)
            ends = done[:, part].long()
            episode = ends.cumsum(1) - ends
            steps = torch.arange(ends.shape[1], dtype=errors.dtype, device=errors.device)
            gaps = steps - steps[:, None]
            if bug == "ratio_of_powers":
                powers = decay**steps / decay ** steps[:, None]
            else:
                powers = decay ** gaps.clamp(min=0)
            linked = (episode[:, :, None] == episode[:, None]) & (gaps >= 0)
            local = (torch.where(linked, powers, 0) * errors[:, None, part]).sum(2)
            last = episode[:, -1:] if bug == "done_at_chunk_end" else ends.sum(1, keepdim=True)
            result[:, part] = local + carry * decay ** (len(steps) - steps) * (episode == last)
            carry = result[:, start : start + 1]
        return result.to(rewards.dtype)

    return advantages


def doubling(rewards, values, done, gamma, lam):
    """Scan in a logarithmic number of rounds."""
    check(rewards, values, done, gamma, lam)
    total, alive, span = td_errors(rewards, values, done, gamma), ~done, 1
    while span < rewards.shape[1]:
        total[:, :-span] += (gamma * lam) ** span * total[:, span:] * alive[:, :-span]
        alive[:, :-span] = alive[:, :-span] & alive[:, span:]
        span *= 2
    return total.to(rewards.dtype)


def inputs(draw, envs, steps, gamma=0.99, lam=0.95, ends=0.1):
    done = draw.uniform(envs, steps) < ends
    return draw.normal(envs, steps), draw.normal(envs, steps + 1), done, gamma, lam


def samples(device, dtype):
    draw = Draw(device, dtype)
    return [inputs(draw, 4, 16), inputs(draw, 3, 40, 0.9, 0.8)]


def sweep(draw, size):
    yield inputs(draw, 3, size)
    yield inputs(draw, size, 5, 1.0, 1.0)
    yield inputs(draw, 2, size, 0.9, 0.0)


BUGS = {
    "done_at_chunk_end": ("boundary", witness(reference, lambda d: inputs(d, 32, 100))),
    "ratio_of_powers": ("numerics", witness(reference, lambda d: inputs(d, 2, 60, 0.99, 0.1))),
    "narrow_decay": (
        "precision",
        witness(reference, lambda d: inputs(d, 4, 400, 0.998, 1.0, 0), dtype=torch.bfloat16),
    ),
}
CASES = family(
    "gae",
    make,
    {"doubling": doubling},
    BUGS,
    samples,
    torch_ref=reference,
    valid=domain(check, lambda r, v, *_: bounded(r, v, limit=1e4)),
)
