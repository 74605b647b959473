import os
import signal

import pytest

pytest.register_assert_rewrite("harness")

# The tests count on the default seed and on slow tests being off, whatever the caller has set.
for variable in list(os.environ):
    if variable.startswith(("PYTORCH_TEST", "PYTORCH_OPINFO", "DEVTEST_", "EXPECTTEST_")):
        del os.environ[variable]
# They also name the generated tests, which would double on a machine with a GPU.
os.environ["PYTORCH_TESTING_DEVICE_EXCEPT_FOR"] = "cuda,hpu"
# In the background of a shell, Ctrl-C is ignored, and the children of tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
