import harness
import pytest
import torch

SOURCE = """
    class T(devtest.MultiProcessTestCase):
        world_size = 2

        @devtest.skip_if_lt_x_gpu(2)
        def test_two(self): self.fail()

        @devtest.skip_if_lt_x_gpu(2, allow_cpu=True)
        def test_two_or_cpu(self): self.fail()

        @devtest.skip_if_no_gpu
        def test_one_each(self): self.fail()
"""


@pytest.mark.parametrize(
    ("count", "running"),
    [(0, {"two_or_cpu"}), (1, set()), (2, {"two", "two_or_cpu", "one_each"})],
)
def test_gpu_counts(monkeypatch, count, running):
    accelerator = torch.device("cuda") if count else None
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: accelerator)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert harness.run(SOURCE).kinds == {
        f"T.test_{name}": "fail" if name in running else "skip"
        for name in ("two", "two_or_cpu", "one_each")
    }


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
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
