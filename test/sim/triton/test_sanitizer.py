"""What the sanitizer reports, what it accepts, and what its reports say."""

import itertools
import random
import re
import signal
import threading
import traceback

import pytest
import torch
import triton
import triton.language as tl

from devtest import SanitizerError, UsageError


def zeros(device, *shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=device)


# Bounds


@triton.jit
def fill_kernel(out_ptr, start, step, N: tl.constexpr):
    tl.store(out_ptr + start + (tl.program_id(0) * N + tl.arange(0, N)) * step, 7)


def test_a_report_names_everything_and_memory_is_untouched(device):
    whole = zeros(device, 16)
    with pytest.raises(SanitizerError) as caught:
        fill_kernel[(2,)](whole[:6], 0, 1, 4)
    line = fill_kernel.fn.__code__.co_firstlineno + 2
    assert str(caught.value).splitlines()[:4] == [
        f"Out-of-bounds store in the Triton kernel fill_kernel, at {__file__}:{line}",
        "    tl.store(out_ptr + start + (tl.program_id(0) * N + tl.arange(0, N)) * step, 7)",
        "Program (1, 0, 0) of the grid (2, 1, 1) stores to out_ptr + 6.",
        "out_ptr is a float32 tensor of shape (6,), and its last element is at offset 5.",
    ]
    assert traceback.extract_tb(caught.tb)[-1].lineno == line
    assert whole.tolist() == [7] * 4 + [0] * 12


def test_a_report_in_a_helper_names_its_caller(device):
    @triton.jit
    def kernel(x):
        fill_kernel(x, 9, 1, 1)

    with pytest.raises(SanitizerError, match=r"Called from .*\n +fill_kernel\(x, 9, 1, 1\)"):
        kernel[(1,)](zeros(device, 2))


def test_exactly_the_elements_of_a_view_may_be_accessed(device):
    rng = random.Random(0)
    numbers = torch.arange(120, device=device).view(4, 5, 6)
    for _ in range(60):
        view = numbers[
            tuple(slice(rng.randrange(2), rng.randint(2, n), rng.randint(1, 2)) for n in (4, 5, 6))
        ]
        view = view.permute(rng.sample(range(3), 3))
        offsets = set((view - view.min()).flatten().tolist())
        target = numbers.clone().as_strided(view.shape, view.stride(), view.storage_offset())
        for _ in range(8):
            start = rng.choice(sorted(offsets)) + rng.choice([-1, 0, 0, 0, 1])
            step, lanes = rng.choice([1, 1, 2, 6, -6]), rng.choice([1, 2, 4])
            try:
                fill_kernel[(1,)](target, start, step, lanes)
                is_accepted = True
            except SanitizerError:
                is_accepted = False
            assert is_accepted == offsets.issuperset(range(start, start + step * lanes, step))


@pytest.mark.parametrize("start", [0, 2**31 - 1, -(2**31), 2**45, -(2**60)])
def test_an_empty_tensor_and_a_distant_offset(device, start):
    with pytest.raises(SanitizerError, match="Out-of-bounds store"):
        fill_kernel[(1,)](zeros(device, 1 if start else 0), start, 1, 1)


def test_a_pointer_that_lands_in_another_argument_is_out_of_bounds(device):
    @triton.jit
    def kernel(first, second, reach):
        lanes = tl.arange(0, 2)
        tl.load(tl.where(lanes == 0, first, second)[:, None].T + reach)

    first, second = zeros(device, 2, 4)
    kernel[(1,)](first, second, 3)
    with pytest.raises(SanitizerError, match=r"loads from first \+ 4\."):
        kernel[(1,)](first, second, 4)


def test_a_view_with_a_stride_of_zero_may_reach_its_whole_storage(device):
    x = zeros(device, 3, 2)
    fill_kernel[(1,)](x.as_strided((5, 2), (0, 1)), 2, 1, 4)
    assert x.tolist() == [[0, 0], [7, 7], [7, 7]]
    with pytest.raises(SanitizerError, match="its storage has the offsets -2 to 3"):
        fill_kernel[(1,)](x[1].expand(5, 2), 0, 1, 8)


def test_a_wrapper_of_a_tensor(device):
    class Shifted:
        def __init__(self, tensor):
            self.tensor, self.dtype = tensor, tensor.dtype

        def data_ptr(self):
            return self.tensor[3:].data_ptr()

    x = zeros(device, 4)
    fill_kernel[(1,)](Shifted(x), 0, -1, 2)
    assert x.tolist() == [0, 0, 7, 7]
    with pytest.raises(SanitizerError, match=r"stores to out_ptr \+ 1\."):
        fill_kernel[(1,)](Shifted(x), 0, 1, 2)


def test_a_cast_pointer_is_checked_in_bytes(device):
    @triton.jit
    def kernel(x, skip, N: tl.constexpr):
        tl.store((x + skip).to(tl.pointer_type(tl.int32)) + tl.arange(0, N), -1)

    x = zeros(device, 10, dtype=torch.uint8)
    kernel[(1,)](x, 0, 2)
    assert x.tolist() == [255] * 8 + [0] * 2
    with pytest.raises(SanitizerError, match="Out-of-bounds store"):
        kernel[(1,)](x, 4, 2)
    with pytest.raises(SanitizerError, match="Misaligned store"):
        kernel[(1,)](x, 2, 1)


@triton.jit
def table_kernel(table, count, N: tl.constexpr):
    rows = tl.arange(0, 4)
    pointers = tl.load(table + rows, mask=rows < count).to(tl.pointer_type(tl.float32))
    tl.store(pointers[:, None] + tl.arange(0, N), 1 + rows[:, None], mask=rows[:, None] < count)


def test_a_tensor_of_pointers(device):
    tensors = [zeros(device, 2) for _ in range(3)]
    table = torch.tensor([each.data_ptr() for each in tensors], device=device)
    table_kernel[(1,)](table, 3, 2)
    assert torch.cat(tensors).tolist() == [1, 1, 2, 2, 3, 3]
    with pytest.raises(SanitizerError, match=r"<the tensor at 0x\w+> \+ 2"):
        table_kernel[(1,)](table, 3, 4)
    table[0] = 4096
    with pytest.raises(SanitizerError, match="0x1000, which is in no live tensor"):
        table_kernel[(1,)](table, 3, 2)


def test_findings_can_be_warnings_or_be_ignored_and_memory_stays_safe(device, monkeypatch):
    x = zeros(device, 6)
    monkeypatch.setenv("DEVTEST_TRITON_SANITIZER", " Warn")
    with pytest.warns(RuntimeWarning, match="Out-of-bounds store") as caught:
        fill_kernel[(50,)](x[:5], 0, 1, 1024)
    assert len(caught) == 1 and x.tolist() == [7] * 6
    monkeypatch.setenv("DEVTEST_TRITON_SANITIZER", "0")
    fill_kernel[(1,)](x, 2**40, 1, 4)
    monkeypatch.setenv("DEVTEST_TRITON_SANITIZER", "loud")
    with pytest.raises(UsageError, match="Set it to error, warn or off"):
        fill_kernel[(1,)](x, 0, 1, 4)


# Races


@triton.jit
def copy_kernel(x, sources, targets):
    me = tl.program_id(0)
    tl.store(x + tl.load(targets + me), tl.load(x + tl.load(sources + me)))


def results_of_every_interleaving(values, sources, targets):
    results = set()
    for schedule in set(itertools.permutations([*range(len(sources))] * 2)):
        memory, loaded = list(values), {}
        for program in schedule:
            if program in loaded:
                memory[targets[program]] = loaded[program]
            else:
                loaded[program] = memory[sources[program]]
        results.add(tuple(memory))
    return results


def test_a_race_is_reported_exactly_if_the_order_matters(device):
    rng, verdicts = random.Random(1), set()
    for _ in range(150):
        values = [rng.randrange(3) for _ in range(5)]
        sources, targets = ([rng.randrange(5) for _ in range(2)] for _ in range(2))
        expected = results_of_every_interleaving(values, sources, targets)
        x, *indices = (torch.tensor(each, device=device) for each in (values, sources, targets))
        try:
            copy_kernel[(2,)](x, *indices)
        except SanitizerError:
            assert len(expected) > 1
        else:
            assert expected == {tuple(x.tolist())}
        verdicts.add(len(expected) > 1)
    assert verdicts == {False, True}


def test_a_race_report_names_both_accesses(device):
    @triton.jit
    def kernel(total):
        tl.store(total + 2, tl.load(total + 2) + 1.5)

    with pytest.raises(SanitizerError) as caught:
        kernel[(1, 2)](zeros(device, 3))
    found = re.findall(r"Program (.*), at \S+\n +(.*)", str(caught.value))
    source = "tl.store(total + 2, tl.load(total + 2) + 1.5)"
    assert found == [
        ("(0, 0, 0) stores 1.5 to total + 2", source),
        ("(0, 1, 0) stores 3.0 to total + 2", source),
    ]


def test_two_arguments_that_share_memory_race(device):
    @triton.jit
    def kernel(source, target):
        tl.store(target + tl.program_id(0), tl.load(source + tl.program_id(0)))

    x = torch.arange(4, device=device)
    kernel[(4,)](x, x)
    with pytest.raises(SanitizerError, match=r"(?s)loads from source \+ 0.*stores to target \+ 1"):
        kernel[(3,)](x[1:], x[:-1])


def test_lanes_of_one_store_race_only_with_different_values(device):
    @triton.jit
    def kernel(out, divisor):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes // 2, lanes // divisor)

    kernel[(1,)](zeros(device, 2), 2)
    with pytest.raises(SanitizerError, match=r"stores both 0.0 and 1.0 to out \+ 1"):
        kernel[(1,)](zeros(device, 2), 3)


def test_clearing_in_one_program_races_with_atomics(device):
    @triton.jit
    def kernel(total):
        if tl.program_id(0) == 0:
            tl.store(total, 0)
        tl.atomic_add(total, 1)

    for dtype in (torch.float32, torch.int32):
        with pytest.raises(SanitizerError, match=r"(?s)stores to total.*does an atomic on total"):
            kernel[(3,)](zeros(device, 1, dtype=dtype))


def test_the_last_program_id_is_not_the_last_to_finish(device):
    @triton.jit
    def kernel(parts, total, count, USES_COUNT: tl.constexpr):
        me = tl.program_id(0)
        tl.store(parts + me, me + 1)
        ticket = tl.atomic_add(count, 1)
        if (ticket if USES_COUNT else me) == 3:
            tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 4))))
            tl.store(count, 0)

    total = zeros(device, 1)
    kernel[(4,)](zeros(device, 4), total, zeros(device, 1, dtype=torch.int32), True)
    assert total.item() == 10
    with pytest.raises(SanitizerError, match="Race between programs"):
        kernel[(4,)](zeros(device, 4), total, zeros(device, 1, dtype=torch.int32), False)


def test_repeated_work_and_discarded_loads_are_harmless(device, capsys):
    @triton.jit
    def kernel(x, shared):
        lanes = tl.arange(0, 4)
        tl.store(shared, 0)
        tl.store(shared, 5)
        tl.store(x + lanes, tl.load(x + lanes) + 1, mask=lanes == tl.program_id(0))
        print("once")

    x, shared = zeros(device, 4), zeros(device, 1)
    kernel[(4,)](x, shared)
    assert (x.tolist(), shared.item(), capsys.readouterr().out) == ([1] * 4, 5, "once\n" * 4)


@triton.jit
def locked_kernel(total, locks, KIND: tl.constexpr):
    lock = locks + (tl.program_id(0) % 2 if KIND == "two locks" else 0)
    order: tl.constexpr = "relaxed" if KIND == "relaxed" else "acq_rel"
    if KIND == "no loop":
        tl.atomic_cas(lock, 0, 1)
    else:
        while tl.atomic_cas(lock, 0, 1, sem=order) == 1:
            pass
    tl.atomic_add(total, 1, mask=tl.program_id(0) < 0)
    value = tl.load(total) + 1
    if KIND == "early release":
        tl.atomic_xchg(lock, 0)
    tl.store(total, value)
    if KIND == "plain release":
        tl.debug_barrier()
        tl.store(lock, 0)
    elif KIND != "never released" and KIND != "early release":
        tl.atomic_xchg(lock, 0, sem=order)


@pytest.mark.parametrize("kind", ["right", "plain release"])
def test_a_lock_orders_programs(device, kind):
    total = zeros(device, 1)
    locked_kernel[(20,)](total, zeros(device, 2, dtype=torch.int32), kind)
    assert total.item() == 20


@pytest.mark.parametrize("kind", ["two locks", "relaxed", "no loop", "early release"])
def test_a_broken_lock_does_not(device, kind):
    with pytest.raises(SanitizerError, match="Race between programs"):
        locked_kernel[(4,)](zeros(device, 1), zeros(device, 2, dtype=torch.int32), kind)


def test_a_lock_that_is_never_released_is_a_deadlock(device):
    threads = threading.active_count()
    with pytest.raises(SanitizerError, match=r"(?s)Deadlock.*while tl.atomic_cas.*never change"):
        locked_kernel[(4,)](zeros(device, 1), zeros(device, 2, dtype=torch.int32), "never released")
    assert threading.active_count() == threads


@triton.jit
def barrier_kernel(x, count, ROUNDS: tl.constexpr, IS_VOLATILE: tl.constexpr):
    me, programs = tl.program_id(0), tl.num_programs(0)
    for phase in range(2 * ROUNDS):
        if phase % 2 == 0:
            tl.store(x + programs + me, tl.load(x + (me + 1) % programs))
        else:
            tl.store(x + me, tl.load(x + programs + me))
        tl.atomic_add(count, 1, sem="release")
        goal = (phase + 1) * programs
        while (tl.load(count, volatile=True) if IS_VOLATILE else tl.atomic_add(count, 0)) < goal:
            pass


@pytest.mark.parametrize("is_volatile", [False, True])
def test_programs_that_wait_at_a_barrier_take_turns(device, is_volatile):
    x = torch.arange(10, device=device)
    barrier_kernel[(5,)](x, zeros(device, 1, dtype=torch.int32), 2, is_volatile)
    assert x[:5].tolist() == [2, 3, 4, 0, 1]


def test_a_barrier_needs_every_program_to_fit_on_the_gpu(device):
    with pytest.raises(SanitizerError, match="All 216 programs that the GPU can hold"):
        count = zeros(device, 1, dtype=torch.int32)
        barrier_kernel[(217,)](zeros(device, 434), count, 1, False, num_warps=32)


def test_a_chain_of_programs_that_count_their_attempts_ends(device):
    @triton.jit
    def kernel(sums, flags, attempts):
        me = tl.program_id(0)
        while tl.atomic_add(flags + me, 0) == 0:
            tl.atomic_add(attempts, 1)
        tl.store(sums + me + 1, tl.load(sums + me) + 1)
        tl.atomic_xchg(flags + me + 1, 1)

    sums, flags = zeros(device, 41), zeros(device, 41, dtype=torch.int32)
    flags[0] = 1
    kernel[(40,)](sums, flags, zeros(device, 1))
    assert sums.tolist() == list(range(41))


def test_a_compare_and_swap_loop_may_load_a_stale_value(device):
    @triton.jit
    def kernel(total, values):
        value, seen, old = tl.load(values + tl.program_id(0)), tl.load(total), -1
        while seen != old:
            old = seen
            new = (old.to(tl.float32, bitcast=True) + value).to(tl.int32, bitcast=True)
            seen = tl.atomic_cas(total, old, new)

    total, values = zeros(device, 1, dtype=torch.int32), torch.randn(30, device=device)
    kernel[(30,)](total, values)
    assert total.view(torch.float32).item() == pytest.approx(values.sum().item(), abs=1e-5)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timers")
@pytest.mark.parametrize("endless", [0, 1])
def test_an_interruption_ends_every_program(device, endless):
    @triton.jit
    def kernel(flag, count, ENDLESS: tl.constexpr):
        if tl.program_id(0) == 0:
            while tl.atomic_add(flag, 0) == 0:
                pass
        else:
            tl.atomic_xchg(flag, ENDLESS)
            while tl.atomic_add(count, 1) >= 0:
                pass

    threads = threading.active_count()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            kernel[(2,)](*zeros(device, 2, 1, dtype=torch.int32), endless)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert all(line for _, line in traceback.walk_tb(caught.tb))
    assert threading.active_count() == threads


def test_a_loop_that_reads_one_address_is_not_a_deadlock(device):
    @triton.jit
    def kernel(out, limit):
        for _ in range(3):
            steps = 0
            while steps < tl.load(limit):
                steps += 1
            tl.store(out, steps, mask=False)
        tl.store(out, 1)

    for limit in (1, 9):
        out = zeros(device, 1)
        kernel[(2,)](out, torch.tensor([limit], device=device))
        assert out.item() == 1


@pytest.mark.skipif(not hasattr(tl, "atomic_poll"), reason="this Triton has no atomic_poll")
def test_atomic_poll_waits_for_a_later_program(device):
    @triton.jit
    def kernel(x, flag):
        if tl.program_id(0) == 0:
            tl.atomic_poll(flag, 1)
            tl.store(x, tl.load(x) * 2 + tl.atomic_poll(flag, 5, timeout_ns=10))
        else:
            tl.store(x, 3)
            tl.atomic_store(flag, 1)

    x = zeros(device, 1)
    kernel[(2,)](x, zeros(device, 1, dtype=torch.int32))
    assert x.item() == 6
