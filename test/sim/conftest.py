"""Nothing undoes sim's registration or a device-side assert, so a test of either gets a fork."""

import importlib
import multiprocessing
import traceback

import pytest
import torch

import devtest

# The first backward pass starts a thread for each device type that is known by then, and a fork of
# such a process cannot use autograd. Now, before any test has run, there is none.
torch.ones((), requires_grad=True).backward()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("forked_with_sim")
    if marker is None:
        return None
    if "fork" not in multiprocessing.get_all_start_methods() or torch.accelerator.is_available():
        pytest.skip("needs fork, and no real accelerator")
    importlib.import_module("torch._dynamo")  # Once, and not in each fork with an optimizer.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    device = marker.args[0] if marker.args else "sim"
    arguments = (pyfuncitem, marker.kwargs.get("on", True) and device, sender)
    child = context.Process(target=_run, args=arguments)
    child.start()
    sender.close()
    try:
        failure = receiver.recv() if receiver.poll(300) else "It hangs."
    except EOFError:
        failure = "The process crashed."
    child.kill()
    child.join()
    if failure:
        pytest.fail(failure, pytrace=False)
    return True


def _run(item, device, sender):
    try:
        torch.set_num_threads(1)
        if device:
            devtest.enable_sim(device)
        torch.manual_seed(0)
        item.obj(**{name: item.funcargs[name] for name in item._fixtureinfo.argnames})
    except BaseException:
        sender.send(traceback.format_exc())
    else:
        sender.send(None)
