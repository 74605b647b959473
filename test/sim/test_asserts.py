import inspect

import pytest
import torch
from torch.nn import functional

from devtest.devices.registry import device_types

pytestmark = pytest.mark.forked_with_sim

TRIGGERS = {
    "index": lambda x, bad: x[bad.cpu()],
    "index_put": lambda x, bad: x.clone().index_put_((bad,), x[0]),
    "gather": lambda x, bad: x.gather(1, bad[None]),
    "embedding": lambda x, bad: functional.embedding(bad, x),
    "embedding_bag": lambda x, bad: functional.embedding_bag(bad[None], x),
    "cross_entropy": lambda x, bad: functional.cross_entropy(x, bad),
    "binary_cross_entropy": lambda x, bad: functional.binary_cross_entropy(x + 1, x.detach()),
    "multinomial": lambda x, bad: x[(-x).multinomial(1)],
}


@pytest.mark.parametrize("name", TRIGGERS)
def test_an_assert_is_deferred_and_sticky(name):
    x = torch.ones(2, 3, device="sim", requires_grad=True)
    TRIGGERS[name](x, torch.tensor([1, 10**9], device="sim")).sum().backward()
    line = inspect.getsourcelines(TRIGGERS[name])[1]
    with pytest.raises(
        torch.AcceleratorError, match=rf"device-side assert triggered\n.*test_asserts.py:{line}:"
    ):
        x.grad.cpu()
    for later in (torch.accelerator.synchronize, x.exp, lambda: torch.ones(1, device="sim:1")):
        with pytest.raises(torch.AcceleratorError):
            later()
    assert torch.ones(1).exp() > 2


def test_whatever_waits_for_the_device_reports_the_assert():
    from devtest.sim.status import status

    x = torch.ones(2, device="sim")
    x[torch.tensor([2])]
    waits = [x[0].item, x.tolist, x.nonzero, x.unique, x.__repr__, torch.sim.Event().synchronize]
    for wait in [*waits, lambda: x.equal(x), lambda: torch.ones(1).to("sim")]:
        status.is_unusable = False
        x.to("sim:1").add_(1)
        with pytest.raises(torch.AcceleratorError):
            wait()


def test_a_search_for_bad_inputs_can_ask_for_plain_errors():
    x = torch.ones(2, device="sim")
    with device_types()["sim"].recoverable_errors(), pytest.raises(IndexError):
        x[torch.tensor([2])]
    torch.sim.synchronize()


def test_what_the_host_can_see_is_refused_at_once():
    x, index = torch.ones(2, 3, device="sim"), torch.tensor([9], device="sim")
    mistakes = [
        lambda: x[9],
        lambda: x.index_select(5, index),
        lambda: x.gather(0, index),
        lambda: x[:0][index],
        lambda: x[torch.ones(7, dtype=torch.bool)],
        lambda: torch.linalg.cholesky(-x[:, :2]),
    ]
    for mistake in mistakes:
        with pytest.raises((IndexError, RuntimeError)):
            mistake()
        torch.sim.synchronize()
