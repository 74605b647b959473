"""``DynamoTestCase`` and ``InductorTestCase``, the base classes for tests of ``torch.compile``."""

import contextlib

from devtest._base.settings import env_text
from devtest._compat import torch_compile
from devtest.core.testcase import TestCase


class DynamoTestCase(TestCase):
    """A ``TestCase`` in which each test starts with no compiled code and with empty counters.

    It replaces ``torch._dynamo.test_case.TestCase``. Dynamo raises its errors in place of falling
    back to eager mode, and ``nested_graph_breaks`` is on. An override of ``setUp``, ``setUpClass``
    or ``tearDownClass`` must call ``super()``.

    Args:
        methodName: The name of the test method, as in unittest. The runner supplies it.

    Example:
        >>> import torch, devtest
        >>> class TestCompiled(devtest.DynamoTestCase):
        ...     def test_sin(self):
        ...         compiled = torch.compile(torch.sin, backend="eager", fullgraph=True)
        ...         self.assertEqual(compiled(torch.zeros(2)), [0.0, 0.0])
    """

    _exit_stack: contextlib.ExitStack
    """It is closed after the last test. As in torch, a subclass may add its own patches to it."""

    @classmethod
    def setUpClass(cls) -> None:
        """Change dynamo's settings for the tests of the class."""
        super().setUpClass()
        cls._exit_stack = contextlib.ExitStack()
        cls.addClassCleanup(cls._exit_stack.close)  # For a subclass whose setUpClass raises.
        cls._exit_stack.enter_context(torch_compile.strict_dynamo())

    @classmethod
    def tearDownClass(cls) -> None:
        """Restore dynamo's settings."""
        cls._exit_stack.close()
        super().tearDownClass()

    def setUp(self) -> None:
        """Reset dynamo now, and again when the test has ended."""
        super().setUp()
        self.enterContext(torch_compile.fresh_dynamo())


class InductorTestCase(DynamoTestCase):
    """A ``DynamoTestCase`` in which each test has inductor's caches on, in an empty folder.

    It replaces ``torch._inductor.test_case.TestCase``. ``TORCHINDUCTOR_FX_GRAPH_CACHE`` overrides
    the graph cache. With ``INDUCTOR_TEST_DISABLE_FRESH_CACHE=1`` or ``TORCH_COMPILE_DEBUG=1``, the
    tests use inductor's usual folder.

    Args:
        methodName: The name of the test method, as in unittest. The runner supplies it.
    """

    def setUp(self) -> None:
        """Reset dynamo, and give inductor its caches."""
        super().setUp()
        chosen = map(
            env_text, ("TORCHINDUCTOR_FX_GRAPH_CACHE", "TORCHINDUCTOR_FX_GRAPH_CACHE_DEFAULT")
        )
        kept = map(env_text, ("INDUCTOR_TEST_DISABLE_FRESH_CACHE", "TORCH_COMPILE_DEBUG"))
        self.enterContext(
            torch_compile.inductor_caches(graph_cache=not any(chosen), fresh_folder="1" not in kept)
        )
