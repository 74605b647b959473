"""These tests use CPU tensors and ``TRITON_INTERPRET=1``, or CUDA if it is simulated or real."""

import importlib.util
import os
from unittest import mock

import pytest
import torch

import devtest

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]
VARIABLES = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}


class TurnsOnTheSanitizer(devtest.TestCase):
    """Some of the files here do not import devtest, so its plugin would leave them alone."""


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with mock.patch.dict(os.environ, VARIABLES):
        return (yield)


@pytest.fixture(autouse=True)
def device():
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, VARIABLES):
        yield "cpu" if VARIABLES else "cuda"
