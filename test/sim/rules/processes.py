"""Run each program in a fork of one prepared process, which has not initialized its device."""

import concurrent.futures
import dataclasses
import gc
import importlib
import inspect
import multiprocessing
import os
import traceback

import torch

import devtest

from . import load_rules

TIMEOUT_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class Failure:
    """The first exception of a program, and the last line of its file that it passed through."""

    message: str
    line: int | None = None
    traceback: str = ""


class PreparedProcess:
    """A spawned process that has imported torch, and has the simulator on if it is asked for."""

    def __init__(self, device, *, simulated):
        self.device = device
        self.simulated = simulated
        self._pool = concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _prepare, (device, simulated)
        )

    def run(self, name, program):
        """Run a rule's ``"wrong"`` or ``"right"`` program, and return its Failure or None."""
        return self._pool.submit(_run_in_fork, name, program, self.device).result()

    def close(self):
        self._pool.shutdown()


def _prepare(device, simulated):
    torch.set_num_threads(1)
    if simulated:
        devtest.enable_sim(device)
    else:
        # Otherwise is_available() initializes the driver, which a fork then cannot use.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    # Optimizers and deterministic mode import these, which would take a second in each fork.
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch._inductor.config")
    load_rules()
    gc.freeze()


def _run_in_fork(name, program, device):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    function = getattr(load_rules()[name], program)
    child = context.Process(target=lambda: sender.send(_run(function, device)))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(TIMEOUT_SECONDS) else Failure("The program hangs.")
    except EOFError:
        return Failure("The process crashed.")
    finally:
        child.kill()
        child.join()


def _run(function, device):
    available = {"device": device, "gpu": torch.get_device_module(device)}
    try:
        torch.manual_seed(0)
        function(**{name: available[name] for name in inspect.signature(function).parameters})
    except Exception as exception:
        return _describe(exception, inspect.getfile(function))
    return None


def _describe(exception, file):
    # An error during graph capture causes a second one when the capture ends.
    earlier = exception.__context__ and _describe(exception.__context__, file)
    if earlier and earlier.line:
        return earlier
    frames = traceback.extract_tb(exception.__traceback__)
    return Failure(
        message="".join(traceback.format_exception_only(exception)),
        line=next((frame.lineno for frame in reversed(frames) if frame.filename == file), None),
        traceback="".join(traceback.format_exception(exception)),
    )
