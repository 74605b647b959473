"""check_op on Triton kernels: the sanitizer's reports, autotuning, and the limits of a launch."""

import pytest
import torch
import triton
import triton.language as tl
from opcheck.searching import findings, passes, randn

import devtest

FORWARD = {"derivatives": 0}


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVTEST_CACHE_DIR", str(tmp_path))


def row_sum(x):
    return x.sum(-1)


@triton.jit
def row_sum_kernel(x_ptr, out_ptr, stride, n, BUG: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(1 if BUG == "grid" else 0)
    if BUG != "int32":
        row = row.to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, BLOCK if BUG == "one block" else n, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        total += tl.load(
            x_ptr + row * stride + columns, mask=columns < n + (BUG == "mask"), other=0
        )
    if BUG == "atomic":
        tl.atomic_add(out_ptr + row, tl.sum(total))
    else:
        tl.store(out_ptr + row, tl.sum(total))


def launching(bug, block=None, tuned=()):
    configs = [triton.Config({"BLOCK": size}) for size in tuned]
    kernel = triton.autotune(configs, key=["n"])(row_sum_kernel) if tuned else row_sum_kernel

    def op(x):
        x = x if x.stride(1) == 1 else x.contiguous()
        out, (rows, n) = x.new_zeros(len(x)), x.shape
        options = {} if tuned else {"BLOCK": block(n) if block else 4096}
        kernel[(1, rows) if bug == "grid" else (rows,)](x, out, x.stride(0), n, bug, **options)
        return out

    return op


def search(device, op, rows=20, **options):
    options = {"torch_ref": row_sum, "valid": lambda x: len(x) <= rows, **FORWARD, **options}
    return findings(op, [(randn(4, 16),)], device=device, **options)


def test_a_right_kernel_passes(device):
    options = {"torch_ref": row_sum, "valid": lambda x: len(x) <= 20, "device": device}
    report = passes(launching("", tuned=(2048, 4096)), [(randn(4, 16),)], **options, **FORWARD)
    assert report.checked["autotuning"] and report.longest["dim 1 of x"] > 2**16


def test_a_report_of_the_sanitizer_is_a_finding(device):
    finding = search(device, launching("mask"))[0]
    assert finding.check == "crashes" and "Out-of-bounds load" in finding.detail


def test_an_error_of_the_compiler_is_a_finding(device):
    finding = search(device, launching("", block=lambda n: max(n, 1)), valid=None)[0]
    assert "power of 2" in finding.detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="A real GPU cannot only reserve memory.")
def test_offsets_past_32_bits_are_tried(device):
    assert [each.key for each in search(device, launching("int32"))] == ["crashes: huge strides"]


@pytest.mark.slow
def test_the_limit_of_a_grid_is_tried_without_running_it(device):
    (finding,) = search(device, launching("grid"), valid=None)
    assert finding.args[0].shape[0] == 65536


def test_every_configuration_is_tried(device):
    op = launching("one block", tuned=(64, 32, 8))
    (finding,) = search(device, op, depth=0)
    assert finding.check == "autotuning" and "BLOCK: 8" in finding.detail


def test_the_call_that_tunes_is_checked(device):
    (finding,) = search(device, launching("atomic", tuned=(16, 32)), depth=0)
    assert "reset_to_zero" in finding.detail


def test_samples_on_the_cpu_name_the_remedy():
    def op(x):
        raise ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")

    with pytest.raises(devtest.UsageError, match='Pass device="cuda"'):
        devtest.check_op(op, [(randn(4, 16),)], torch_ref=row_sum)
