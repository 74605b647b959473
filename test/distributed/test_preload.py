import sys

import harness
import pytest

# A stand-in for CUDA: once it has been touched, every later fork is a bad one.
SOURCE = """
import os, sys, torch
from devtest.distributed.server import is_safe_to_import

torch.toucher = None
torch.accelerator.current_accelerator = lambda: torch.device("cuda")
torch.cuda._is_in_bad_fork = lambda: torch.toucher not in (None, os.getpid())
print(*map(is_safe_to_import, ["harmless", "touching", "missing"]), "harmless" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_the_server_imports_nothing_that_would_cost_its_forks_the_gpu(tmp_path):
    (tmp_path / "harmless.py").touch()
    (tmp_path / "touching.py").write_text("import os, torch\ntorch.toucher = os.getpid()")
    assert harness.python(tmp_path, "-c", SOURCE).stdout == "True False False False\n"
