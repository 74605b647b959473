import sys
import types

import pytest
import torch

import devtest


@pytest.fixture
def machine(monkeypatch):
    """Return a function that describes a machine. Names then taken from devtest are for it."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("devtest.torch_names.")]:
            del sys.modules[name]
        for namespace in (vars(devtest), vars(devtest.torch_names)):
            for name in [name for name in namespace if name in devtest.__all__]:
                del namespace[name]
        for name, value in list(vars(devtest.torch_names).items()):
            if isinstance(value, types.ModuleType):
                delattr(devtest.torch_names, name)

    def describe(capability=None, *, rocm=None, arch="", cudnn=None, **variables):
        properties = types.SimpleNamespace(gcnArchName=arch)
        cuda = "12.8" if capability and not rocm else None
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", rocm)
        with monkeypatch.context() as briefly:
            # The rest of devtest must not take the pretence for a GPU that it can seed.
            briefly.setattr(torch.cuda, "is_available", lambda: bool(capability))
            briefly.setattr(torch.cuda, "device_count", lambda: 1)
            forget()
            __import__("devtest.torch_names.device_flags")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch.backends.cudnn, "is_available", lambda: bool(cudnn))
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)

    __import__("devtest.torch_names")
    yield describe
    forget()
