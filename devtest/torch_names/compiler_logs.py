"""Turning on the logs that ``TORCH_LOGS`` selects for the length of a block, and reading them."""

import contextlib
import io
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from devtest._base.settings import with_env
from devtest._compat import torch_compiler

Capture = Callable[[], AbstractContextManager[None]]


def preserve_log_state() -> AbstractContextManager[None]:
    """Let a ``with`` block choose torch's logs anew, and restore the previous choice afterwards."""
    return torch_compiler.fresh_log_state()


@contextlib.contextmanager
def log_settings(settings: str) -> Iterator[None]:
    """Turn some of torch's logs on in a ``with`` block.

    Args:
        settings: A value for ``TORCH_LOGS``, such as ``"+dynamo,graph_breaks"``.
    """
    with preserve_log_state(), with_env({"TORCH_LOGS": settings}):
        torch_compiler.configure_loggers()
        yield


def multiple_logs_to_string(module: str, *log_options: str) -> tuple[list[io.StringIO], Capture]:
    """Return a stream for each artifact, and a function whose ``with`` block fills the streams.

    Args:
        module: The module of torch that logs them, such as ``"torch._inductor.compile_fx"``.
        *log_options: The artifacts' names in ``TORCH_LOGS``, such as ``"post_grad_graphs"``.
    """
    streams = [io.StringIO() for _ in log_options]

    @contextlib.contextmanager
    def capture() -> Iterator[None]:
        with log_settings(",".join(log_options)), contextlib.ExitStack() as stack:
            for artifact, stream in zip(log_options, streams, strict=True):
                logger = torch_compiler.artifact_logger(module, artifact)
                handler = logging.StreamHandler(stream)
                logger.addHandler(handler)
                stack.callback(logger.removeHandler, handler)
            yield

    return streams, capture


def logs_to_string(module: str, log_option: str) -> tuple[io.StringIO, Capture]:
    """Return a stream, and a function whose ``with`` block writes one artifact to the stream.

    Args:
        module: The module of torch that logs it, such as ``"torch._inductor.compile_fx"``.
        log_option: The artifact's name in ``TORCH_LOGS``, such as ``"post_grad_graphs"``.
    """
    (stream,), capture = multiple_logs_to_string(module, log_option)
    return stream, capture
