import contextlib
import os
import signal

import pytest

pytest.register_assert_rewrite("harness")

# The tests count on the default seed and on slow tests being off, whatever the caller has set.
for variable in list(os.environ):
    if variable.startswith(("PYTORCH_TEST", "PYTORCH_OPINFO", "DEVTEST_", "EXPECTTEST_")):
        del os.environ[variable]
# A process that a test starts is no worker of xdist, even if this one is.
os.environ.pop("PYTEST_XDIST_WORKER", None)
# pytest keeps its cache there, so the runs that tests start would all share their last failures.
os.environ.pop("TOX_ENV_DIR", None)
# The tests also name the generated tests, which would double on a machine with a GPU.
os.environ["PYTORCH_TESTING_DEVICE_EXCEPT_FOR"] = "cuda,hpu"
# In the background of a shell, Ctrl-C is ignored, and the children of tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def limit_file_size():
    """Return a context manager in which writing past a size fails, as on a full disk."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def limited(size):
        soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

    return limited
