"""Writes new keys and values into a paged cache. A slot of -1 marks a padding token."""

import torch
import triton
import triton.language as tl
from torch.autograd.graph import increment_version

from ..common import FLOATS, Family, agree, normal


def reference(key, value, key_cache, value_cache, slots):
    kept = slots >= 0
    page, offset = slots[kept] // key_cache.shape[1], slots[kept] % key_cache.shape[1]
    key_cache[page, offset] = key[kept]
    value_cache[page, offset] = value[kept]


def valid(key, value, key_cache, value_cache, slots):
    if not (
        key.ndim == 3
        and key_cache.ndim == 4
        and key.shape == value.shape
        and key_cache.shape == value_cache.shape
        and key_cache.shape[1] > 0
        and key_cache.shape[2:] == key.shape[1:]
        and key.dtype == value.dtype == key_cache.dtype == value_cache.dtype
        and key.dtype in FLOATS
        and slots.shape == key.shape[:1]
        and slots.dtype in (torch.int32, torch.int64)
    ):
        return False
    used = slots[slots != -1].tolist()
    return len(set(used)) == len(used) and all(0 <= s < key_cache.shape[:2].numel() for s in used)


@triton.jit
def pair_kernel(
    K, V, KC, VC, SLOTS, heads, d, page_size,
    kt, kh, kd, vt, vh, vd, kcp, kco, kch, kcd, vcp, vco, vch, vcd,
    BLOCK: tl.constexpr, BUG: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(SLOTS + token).to(tl.int64)
    skip = slot < 0
    if BUG == "slot_zero_skipped":
        skip = slot <= 0
    if BUG == "padding_written":
        skip = False
    if skip:
        return
    page, offset = slot // page_size, slot % page_size
    for start in range(0, heads * d, BLOCK):
        at = start + tl.arange(0, BLOCK).to(tl.int64)
        head, dim, mask = at // d, at % d, at < heads * d
        k = tl.load(K + token * kt + head * kh + dim * kd, mask)
        v = tl.load(V + token * vt + head * vh + dim * vd, mask)
        tl.store(KC + page * kcp + offset * kco + head * kch + dim * kcd, k, mask)
        tl.store(VC + page * vcp + offset * vco + head * vch + dim * vcd, v, mask)


def make(bug):
    def write_cache(key, value, key_cache, value_cache, slots):
        if key.numel() == 0 or key_cache.numel() == 0:
            return
        if bug == "writes_to_copy":
            key_cache, value_cache = key_cache.contiguous(), value_cache.contiguous()
        value_strides = key.stride() if bug == "value_with_key_strides" else value.stride()
        tensors = key, value, key_cache, value_cache, slots.contiguous()
        strides = *key.stride(), *value_strides, *key_cache.stride(), *value_cache.stride()
        pair_kernel[(len(key),)](*tensors, *key.shape[1:], key_cache.shape[1], *strides, 256, bug)
        increment_version([key_cache, value_cache])

    return write_cache


@triton.jit
def flat_kernel(SRC, CACHE, SLOTS, count, heads, d, page_size, sp, so, sh, sd, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(SLOTS + at // d // heads, at < count, -1).to(tl.int64)
    target = slot // page_size * sp + slot % page_size * so + at // d % heads * sh + at % d * sd
    tl.store(CACHE + target, tl.load(SRC + at, slot >= 0), slot >= 0)


def flat_write_cache(key, value, key_cache, value_cache, slots):
    """One elementwise scatter for each cache."""
    for new, cache in ((key, key_cache), (value, value_cache)):
        if new.numel() and cache.numel():
            sizes = new.numel(), *new.shape[1:], cache.shape[1]
            flat_kernel[(triton.cdiv(new.numel(), 512),)](
                new.contiguous(), cache, slots.contiguous(), *sizes, *cache.stride(), 512
            )
            increment_version(cache)


def inputs(slots, pages=5, page_size=4, heads=2, d=8, device="cuda", dtype=torch.float32):
    draw = normal(device, dtype)
    new = [draw(len(slots), heads, d) for _ in range(2)]
    caches = [draw(pages, page_size, heads, d) for _ in range(2)]
    return *new, *caches, torch.tensor(slots, dtype=torch.int64, device=device)


def samples(device, dtype):
    return [
        inputs([9, 10, 11, 4, 17, 18], 5, 4, 2, 16, device, dtype),
        inputs([21, 3, 40, 41, 12], 6, 8, 3, 20, device, dtype),
    ]


family = Family(
    "kv_cache",
    make,
    samples,
    torch_ref=reference,
    device="cuda",
    valid=valid,
    mutates=["key_cache", "value_cache"],
    derivatives=0,
)
family.right("per_token", "one program per token, any strides", make(""))
family.right("flat", "an elementwise scatter per cache", flat_write_cache)


@family.bug
def slot_zero_skipped(op):
    """The test for padding also skips slot 0."""
    agree(op, reference, *inputs([3, 0]))


@family.bug
def padding_written(op):
    """A padding token is written in front of the cache."""
    key, value, key_pool, value_pool, slots = inputs([3, -1])
    before = key_pool[0].clone()
    op(key, value, key_pool[1:], value_pool[1:], slots)
    assert torch.equal(key_pool[0], before)


@family.bug
def writes_to_copy(op):
    """A cache that is not contiguous is copied, and the write is lost."""
    key, value, *caches, slots = inputs([3, 6])
    agree(op, reference, key, value, *torch.stack(caches, 1).unbind(1), slots)


@family.bug
def value_with_key_strides(op):
    """The values are read with the strides of the keys."""
    key, value, *rest = inputs([3, 6, 7])
    agree(op, reference, key, torch.cat([key, value], 1)[:, 2:], *rest)
