"""When sim exists, and when it refuses to."""

import os
from unittest import mock

import pytest
import torch
from harness import load

import devtest
from devtest.devices import registry

pytestmark = pytest.mark.forked_with_sim(on=False)

ONLY, CUSTOM = "PYTORCH_TESTING_DEVICE_ONLY_FOR", "PYTORCH_TESTING_DEVICE_FOR_CUSTOM"


def classes(arguments="", **variables):
    with mock.patch.dict(os.environ, variables):
        module = load(f"""
            class T(TestCase):
                @devtest.onlyOn(["cpu", "sim"])
                def test(self, device): pass
            devtest.instantiate_device_type_tests(T, globals(), {arguments})
        """)
    return [name for name in vars(module) if name.startswith("T") and name != "TestCase"]


def test_it_exists_only_when_asked_for():
    assert classes() == ["TCPU"] and classes("only_for='sim'") == []
    assert not hasattr(torch, "sim")
    assert classes(**{ONLY: " Sim"}) == ["TSIM"]
    assert classes(**{ONLY: "cpu,sim"}) == classes(**{CUSTOM: "sim"}) == ["TCPU", "TSIM"]
    assert classes("only_for='cuda'", **{CUSTOM: "sim"}) == ["TSIM"]
    assert classes() == ["TCPU"] and classes("only_for='sim'") == ["TSIM"]


def test_an_option_can_require_it():
    assert registry.parse_required(["sim"], "--device") == {"sim"}
    devtest.enable_sim()
    assert torch.accelerator.current_accelerator() == torch.device("sim")
    assert torch.accelerator.device_count() == 2


def test_it_refuses_with_the_reason_and_changes_nothing():
    obstacles = {
        "take the place of cuda.*CUDA_VISIBLE_DEVICES": (torch.cuda, "is_available", lambda: True),
        "take the place of mps.*without mps": (torch.mps, "is_available", lambda: True),
        r"lacks torch._C._acc.DeviceGuard": (torch._C, "_acc", None),
    }
    for reason, patch in obstacles.items():
        with mock.patch.object(*patch), pytest.raises(devtest.UsageError, match=reason):
            classes(**{CUSTOM: "sim"})
    torch.utils.rename_privateuse1_backend("npu")
    with pytest.raises(devtest.UsageError, match="'npu' has taken it"):
        devtest.enable_sim()
    assert not hasattr(torch, "sim")


def test_gpus_that_are_hidden_or_left_out_are_no_obstacle():
    with (
        mock.patch.object(torch.backends.cuda, "is_built", lambda: True),
        mock.patch.object(torch.mps, "is_available", lambda: True),
    ):
        assert classes("allow_mps=True", **{ONLY: "sim"}) == ["TSIM"]
