import os

import harness
import pytest
import torch

import devtest

NAMES = ("two", "two_or_cpu", "one_each", "nccl", "gloo")
SOURCE = """
    class T(devtest.MultiProcessTestCase):
        world_size = 2

        @devtest.skip_if_lt_x_gpu(2)
        def test_two(self): self.fail()

        @devtest.skip_if_lt_x_gpu(2, allow_cpu=True)
        def test_two_or_cpu(self): self.fail()

        @devtest.nccl_skip_if_lt_x_gpu("nccl", 2)
        def test_nccl(self): self.fail()

        @devtest.require_n_gpus_for_nccl_backend(2, "gloo")
        def test_gloo(self): self.fail()

        @devtest.skip_if_no_gpu
        def test_one_each(self): self.fail()
"""


@pytest.mark.parametrize(
    ("count", "running"),
    [(0, {"two_or_cpu", "gloo"}), (1, {"gloo"}), (2, set(NAMES))],
)
def test_gpu_counts(monkeypatch, count, running):
    accelerator = torch.device("cuda") if count else None
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert harness.run(SOURCE).kinds == {
        f"T.test_{name}": "fail" if name in running else "skip" for name in NAMES
    }


@pytest.mark.parametrize("backend", ["nccl", "gloo", "mpi", "ucc"])
@pytest.mark.parametrize(("built", "kind"), [(True, "fail"), (False, "skip")])
def test_back_ends(monkeypatch, backend, built, kind):
    monkeypatch.setattr(torch.distributed, f"is_{backend}_available", lambda: built)
    outcomes = harness.run(f"""
        class T(TestCase):
            @devtest.requires_{backend}()
            def test(self): self.fail()

            @devtest.requires_{backend}
            def test_bare(self): self.fail()
    """)
    assert outcomes.kinds == {"T.test": kind, "T.test_bare": "error"}
    assert "without arguments" in outcomes.texts["T.test_bare"]


@pytest.mark.parametrize(
    ("backends", "kind"), [(None, "skip"), (["nccl", "gloo"], "fail"), (["unheard_of"], "skip")]
)
def test_any_of_several_back_ends(monkeypatch, backends, kind):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    outcomes = harness.run(f"""
        class T(TestCase):
            @devtest.requires_accelerator_dist_backend({backends})
            def test(self): self.fail()
    """)
    assert outcomes.kinds == {"T.test": kind}


@pytest.mark.parametrize(("found", "kind"), [((2, 9, 9), "skip"), ((2, 10, 0), "fail")])
def test_nccl_versions(monkeypatch, found, kind):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.distributed, "is_nccl_available", lambda: True)
        patch.setattr("torch.cuda.nccl.version", lambda: found)
        decorator = devtest.requires_nccl_version((2, 10), "for bfloat16")
    source = "class T(TestCase):\n @decorator\n def test(self): self.fail()"
    assert harness.run(source, decorator=decorator).kinds == {"T.test": kind}


def test_blocking_wait_lasts_for_one_test(monkeypatch):
    keys = ("TORCH_NCCL_BLOCKING_WAIT", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
    monkeypatch.delenv(keys[0], raising=False)
    monkeypatch.setenv(keys[1], "3")

    def read():
        return [os.environ.get(key) for key in keys]

    assert devtest.with_nccl_blocking_wait(read)() == ["1", None]
    assert read() == [None, "3"]
