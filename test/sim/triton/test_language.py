"""A kernel's statements, arguments and errors are those of Triton's compiler."""

import collections
import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp2 as imported_by_name

import devtest

SCALE = tl.constexpr(3)
DTYPE = tl.constexpr(tl.int64)
Strided = collections.namedtuple("Strided", "pointer stride")
COMPILE_ERRORS = (triton.CompilationError, triton.InterpreterError)


def run(kernel, device, *args, size=1, dtype=torch.float64, **kwargs):
    out = torch.zeros(size, dtype=dtype, device=device)
    kernel[(1,)](out, *args, **kwargs)
    return out.tolist()


def test_scalar_arguments_have_their_real_types(device):
    @triton.jit
    def kernel(out, number, small, large, flag, wide: tl.float64, narrow: tl.int8):
        tl.static_assert(number.dtype == tl.float32 and flag.dtype == tl.int1)
        tl.static_assert(narrow.dtype == tl.int8)
        tl.store(out, number.to(tl.float64))
        tl.store(out + 1, small * small)
        tl.store(out + 2, large * 2)
        tl.store(out + 3, wide if flag else wide * 0)

    as_float32 = torch.tensor(0.1).item()
    result = run(kernel, device, 0.1, 2**16 + 1, 2**31, True, 0.1, 5, size=4)
    assert result == [as_float32, 2**17 + 1, 2**32, 0.1]


def test_a_loop_variable_is_an_int32_tensor(device):
    @triton.jit
    def kernel(out, n):
        for i in range(n, n + 1):
            tl.store(out, i * i)
            tl.store(out + 1, i.to(DTYPE.value) * i)
        for i in tl.range(-3, -5, -1, num_stages=2):
            tl.store(out - 1 - i, i // 2)
        for i in tl.static_range(-3, -2):
            tl.store(out + 4, i // 2)

    assert run(kernel, device, 2**16, size=5) == [0, 2**32, -1, -2, -2]


def test_boolean_operators_work_on_each_element(device):
    @triton.jit
    def kernel(out, missing):
        x = tl.arange(0, 8)
        is_chosen = (x > 1 and not x % 4 < 1 and x < 6) or x == 0
        if missing is not None and tl.load(missing) > 0:
            is_chosen = x < 0
        tl.store(out + x, is_chosen)

    assert run(kernel, device, None, size=8) == [1, 0, 1, 1, 0, 1, 0, 0]


def test_names_from_imports_globals_and_closures(device):
    offset = tl.constexpr(0.5)

    @triton.jit
    def helper(x, factor=SCALE):
        return x * factor, min(x, 1, 2) + max(2, 3)

    @triton.jit
    def kernel(out, x):
        a, b = helper(imported_by_name(x))
        tl.store(out, SCALE * a + b + offset + float(SCALE))

    assert run(kernel, device, 2.0) == [3 * 12 + 4 + 0.5 + 3]


def test_a_constant_that_a_tensor_chooses_is_a_tensor(device):
    @triton.jit
    def negative_if(condition):
        if condition:
            return -7
        return 7

    @triton.jit
    def kernel(out, YES: tl.constexpr):
        is_first = tl.program_id(0) == 0
        tl.store(out, (-7 if is_first else 7) // 2)
        tl.store(out + 1, negative_if(is_first) // 2)
        tl.store(out + 2, (-7 if YES else 7) // 2)

    assert run(kernel, device, True, size=3) == [-3, -3, -4]


def test_shadowed_names_constexpr_functions_and_unsigned_inversion(device):
    @triton.constexpr_function
    def with_axis(shape):
        return shape + [2]

    @triton.jit
    def kernel(out, x):
        max = max(x, 3)  # noqa: F823
        block = tl.full(with_axis((2,)), max, tl.uint8)
        if isinstance(block.shape, tl.tuple):
            tl.atomic_xchg(out, tl.sum(~block))

    assert run(kernel, device, 5) == [4 * 250]


def test_calls_that_look_alike_are_not_confused(device):
    @triton.jit
    def kernel(out, x, y, C: tl.constexpr):
        tl.store(out, x * x)
        tl.store(out + 1, x * y)
        tl.store(out + 2, 1 / (y * C))

    assert run(kernel, device, 3.0, 5.0, 0.0, size=3) == [9, 15, float("inf")]
    assert run(kernel, device, 2.0, 4.0, -0.5, size=3) == [4, 8, -0.5]
    assert run(kernel, device, 2, 4, True, size=3) == [4, 8, 0.25]


def test_tuples_and_reinterpreted_tensors_as_arguments(device):
    @triton.jit
    def kernel(out, pair, bits):
        first, second = tl.split(tl.load(pair.pointer + tl.arange(0, 2) * pair.stride))
        tl.store(out, first * 10 + second + tl.load(bits))

    x = torch.tensor([1.0, 9.0, 2.0], device=device)
    one = triton.reinterpret(torch.tensor([0x3C00], dtype=torch.int16, device=device), tl.float16)
    assert run(kernel, device, Strided(x, 2), one) == [13]


def test_a_masked_load_gives_zero_by_default(device):
    @triton.jit
    def kernel(out, x, flags):
        lanes = tl.arange(0, 4)
        tl.store(out + lanes, tl.load(x + lanes, mask=tl.load(flags + lanes)))

    flags = torch.tensor([False, True, True, False], device=device)
    assert run(kernel, device, torch.ones(3, device=device), flags, size=4) == [0, 1, 1, 0]


@pytest.mark.skipif(triton.__version__ >= "3.9", reason="Triton has removed block pointers")
@pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
def test_block_pointers_are_padded_and_checked(device):
    @triton.jit
    def kernel(out, x, n, CHECKED: tl.constexpr):
        block = tl.make_block_ptr(x, (n,), (1,), (0,), (4,), (0,))
        for start in range(0, 8, 4):
            tl.store(out + start + tl.arange(0, 4), tl.load(block, boundary_check=CHECKED))
            block = tl.advance(block, (4,))

    x = torch.arange(1, 7, dtype=torch.bfloat16, device=device)
    assert run(kernel, device, x, 6, (0,), size=8) == [1, 2, 3, 4, 5, 6, 0, 0]
    with pytest.raises(devtest.SanitizerError, match=r"loads from x \+ 6"):
        run(kernel, device, x, 6, (), size=8)


def test_a_descriptor_pads_with_nan_and_adds_atomically(device):
    @triton.jit
    def kernel(out, x):
        source = tl.make_tensor_descriptor(x, [6], [1], [8], padding_option="nan")
        target = tl.make_tensor_descriptor(out, [7], [1], [8])
        target.atomic_add([0], source.load([0]))

    out = torch.zeros(7, dtype=torch.bfloat16, device=device)
    kernel[(3,)](out, torch.ones(6, dtype=torch.bfloat16, device=device))
    assert out[:6].tolist() == [3] * 6 and out[6].isnan()


def test_asserts_run_only_in_debug_mode(device):
    @triton.jit
    def kernel(out, n):
        assert n > 5, "n is too small"
        tl.store(out, n * n)

    assert run(kernel, device, 2) == [4]
    with pytest.raises(RuntimeError, match="device-side assert triggered: n is too small"):
        run(kernel, device, 2, debug=True)
    with pytest.raises(RuntimeError, match="int32 overflow detected"):
        run(kernel, device, 2**16, debug=True)


def test_print_shows_values(device, capsys):
    @triton.jit
    def kernel(out):
        x = tl.full((2,), 1.5, tl.bfloat16)
        print("x is", x)
        tl.device_print("x", x)

    run(kernel, device)
    assert capsys.readouterr().out == "x is [1.5 1.5]\n(0, 0, 0)  x:  [1.5 1.5]\n"


def test_inline_assembly_is_a_skip(device):
    @triton.jit
    def kernel(out, x):
        tl.store(out, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, True, 1))

    with pytest.raises(devtest.NeedsRealGpu, match="Inline assembly needs a real GPU"):
        run(kernel, device, 2)


@triton.jit
def tile_kernel(out, N: tl.constexpr, K: tl.constexpr):
    tl.static_assert(N != 2, "N must not be 2")
    tl.arange(0, N)
    tl.dot(tl.zeros((16, K), tl.float16), tl.zeros((K, 16), tl.float16))


@pytest.mark.parametrize(
    ("n", "k", "message"),
    [(2, 16, "must not be 2"), (3, 16, "power of 2"), (2**21, 16, "numel"), (4, 4, "K >= 16")],
)
def test_the_limits_on_blocks(device, n, k, message):
    with pytest.raises(COMPILE_ERRORS, match=message):
        run(tile_kernel, device, n, k)


def test_the_limits_on_grids_and_warps(device):
    out = torch.zeros(1, device=device)
    tile_kernel[(0, 70_000)](out, 3, 3)
    with pytest.raises(RuntimeError, match=r"Triton Error \[CUDA\]: invalid argument"):
        tile_kernel[(1, 65_536)](out, 4, 16)
    with pytest.raises(triton.OutOfResources, match="threads"):
        tile_kernel[(1,)](out, 4, 16, num_warps=64)
    with pytest.raises(AssertionError, match="num_warps must be a power of 2"):
        tile_kernel[(1,)](out, 4, 16, num_warps=3)


def test_a_launch_keeps_no_tensor_alive(device):
    @triton.jit
    def kernel(out, SIZE: tl.constexpr):
        tl.atomic_add(out + tl.arange(0, SIZE), tl.load(out + 8))

    tuned = triton.autotune([triton.Config({"SIZE": n}) for n in (2, 4)], [])(kernel)
    gc.disable()
    try:
        out = torch.zeros(9, device=device)
        tuned[(3,)](out)
        reference = weakref.ref(out)
        del out
        assert reference() is None
    finally:
        gc.enable()


# Autotuning


def accumulator(configs=(4, 8), **options):
    @triton.autotune([triton.Config({"BLOCK": n}) for n in configs], key=["n"], **options)
    @triton.heuristics({"IS_RAGGED": lambda args: args["n"] % args["BLOCK"] != 0})
    @triton.jit
    def kernel(out, n, BLOCK: tl.constexpr, IS_RAGGED: tl.constexpr):
        tl.static_assert(BLOCK > 2)
        lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.atomic_add(out + lanes, 1.0, mask=lanes < n if IS_RAGGED and BLOCK < 16 else None)

    def add_one(out):
        kernel[lambda meta: (triton.cdiv(len(out), meta["BLOCK"]),)](out, len(out))
        return set(out.tolist())

    return kernel, add_one


def test_trials_are_undone_only_by_the_tuners_hooks(device):
    def new():
        return torch.full((6,), 10.0, device=device)

    assert accumulator(restore_value=["out"])[1](new()) == {11}
    assert accumulator(reset_to_zero=["out"])[1](new()) == {1}
    _, add_one = accumulator()
    assert add_one(new()) != {11}
    assert add_one(new()) == {11}


def test_the_first_configuration_that_compiles_is_chosen(device, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, add_one = accumulator((2, 8, 4), restore_value=["out"], cache_results=True)
    assert add_one(torch.zeros(6, device=device)) == {1}
    assert kernel.best_config.kwargs == {"BLOCK": 8}
    assert list(tmp_path.iterdir()) == []


def test_a_bug_in_a_later_configuration_is_found(device):
    with pytest.raises(devtest.SanitizerError, match="Out-of-bounds atomic") as caught:
        accumulator((4, 16))[1](torch.zeros(6, device=device))
    assert "BLOCK: 16" in caught.value.__notes__[0]
