"""The private settings and state of dynamo and inductor that tests of compiled code depend on.

Each function imports those packages when it is called, since that takes seconds.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import torch


def strict_dynamo() -> contextlib.AbstractContextManager[Any]:
    """Make dynamo raise its errors, and not fall back to eager mode or log metrics."""
    from torch._dynamo import config

    return config.patch(  # type: ignore[no-any-return]
        raise_on_ctx_manager_usage=True, suppress_errors=False, log_compilation_metrics=False
    )


def reset_dynamo() -> None:
    """Discard compiled code and dynamo's counters, and undo what a failed compilation leaves."""
    from torch._dynamo import reset, utils

    reset()
    utils.counters.clear()
    torch._C._autograd._saved_tensors_hooks_enable()


@contextlib.contextmanager
def fresh_dynamo() -> Iterator[None]:
    """Reset dynamo before and after the block, and run it with the settings of one test."""
    from torch._dynamo import config
    from torch._logging._internal import trace_log

    torch.compiler.set_stance("default")
    reset_dynamo()
    handler = logging.NullHandler()  # With a handler, the code that writes trace logs is run.
    trace_log.addHandler(handler)
    try:
        # Patching suppress_errors with its own value restores it if the test changes it.
        with config.patch(nested_graph_breaks=True, suppress_errors=config.suppress_errors):
            yield
    finally:
        trace_log.removeHandler(handler)
        reset_dynamo()


@contextlib.contextmanager
def inductor_caches(*, graph_cache: bool, fresh_folder: bool) -> Iterator[None]:
    """Turn on AOTAutograd's cache, and optionally inductor's own and an empty folder for them."""
    from torch._functorch import config as functorch_config
    from torch._inductor import config, utils

    with contextlib.ExitStack() as undo:
        undo.enter_context(functorch_config.patch(enable_autograd_cache=True))
        if graph_cache:
            undo.enter_context(config.patch(fx_graph_cache=True))
        if fresh_folder:
            undo.enter_context(utils.fresh_cache())
        yield
