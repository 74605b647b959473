"""The names in PyTorch's disabled-tests file, such as ``test_add (__main__.TestOps)``.

They are not patterns. One stands for the test of that very name, and for its variants that differ
only in a device and a dtype, in each class whose name starts with the one in parentheses.
"""

from collections.abc import Iterator

_DTYPES = frozenset(
    {"bool", "uint8", "int8", "int16", "int32", "int64", "complex64", "complex128"}
    | {"bfloat16", "float16", "float32", "float64"}
)
"""The only dtypes that PyTorch removes from the end of a test's name."""


def split_name(name: str) -> tuple[str, str] | None:
    """Return the test and the start of its class's name, or None if a name lacks the class.

    >>> split_name("test_add (__main__.TestOps)")
    ('test_add', 'TestOps')
    """
    test, module, rest = name.strip().partition(" (__main__")
    # PyTorch splits at any space. Ascend's patch allows one in a test's name, as here.
    parts = [test.strip(), f"({rest.split()[0]}"] if module and rest.strip() else name.split()
    return (parts[0], parts[1][1:-1].rpartition(".")[2]) if len(parts) > 1 else None


def names_for(test: str, accelerator: str) -> Iterator[str]:
    """Yield the names under which a test can be disabled: its own, and one without its suffixes.

    Args:
        test: The name of the generated test.
        accelerator: The test's device type if that is CUDA or a PrivateUse1 back end, or ``""``.
    """
    yield test
    rest, _, dtype = test.rpartition("_")
    if dtype in _DTYPES:
        stem, _, device = rest.rpartition("_")
        # PyTorch removes the name of a device that the machine has. That is known only of the CPU
        # and the test's own, so any other test that is named after CUDA gets both forms.
        is_present = device in ("cpu", accelerator or None)
        if is_present or device == "cuda":
            yield stem
        if not is_present:
            yield rest
