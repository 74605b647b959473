"""Objects that ``==`` calls unequal whatever values they would give."""

import dataclasses
import io
from unittest import mock

import numpy as np
import pytest
import torch

import devtest

case = devtest.TestCase()
module = torch.nn.Linear(2, 2)


@dataclasses.dataclass
class Box:
    content: object


async def stream():
    yield 1


MAKERS = {
    "generator": module.parameters,
    "map": lambda: map(abs, [1]),
    "zip": lambda: zip([1], [2], strict=True),
    "reversed": lambda: reversed([1]),
    "loader": lambda: iter(torch.utils.data.DataLoader([1])),
    "values": lambda: module.state_dict().values(),
    "asynchronous generator": stream,
}
WRAPPERS = [lambda x: x, lambda x: {"a": [Box(x)]}]


@pytest.mark.parametrize("wrap", WRAPPERS, ids=["bare", "nested"])
@pytest.mark.parametrize("name", MAKERS)
def test_an_iterator_is_refused(name, wrap):
    make = MAKERS[name]
    for other in (make(), [1], torch.ones(2), np.ones(2), 1):
        for pair in ((wrap(make()), wrap(other)), (wrap(other), wrap(make()))):
            for check in (case.assertEqual, case.assertNotEqual):
                with pytest.raises(devtest.UsageError, match=r"Pass list\(\.\.\.\)"):
                    check(*pair)
            with pytest.raises(ValueError, match=r"Pass list\(\.\.\.\)"):
                devtest.assert_close(*pair)


def test_a_coroutine_is_refused():
    async def compute():
        return 1

    coroutine = compute()
    with pytest.raises(devtest.UsageError, match="await"):
        case.assertNotEqual(coroutine, 1)
    coroutine.close()


def test_identity_is_compared_where_it_is_meant():
    iterator = iter([1, 2])
    case.assertEqual(iter(iterator), iterator)
    case.assertEqual(iterator, mock.ANY)
    case.assertNotEqual(iterator, None)
    case.assertNotEqual(io.StringIO(), io.StringIO())
    case.assertNotEqual(mock.MagicMock(), mock.MagicMock())
    case.assertNotEqual(module, torch.nn.Linear(2, 2))
    case.assertEqual({1: 2}.items(), {1: 2}.items())
    assert list(iterator) == [1, 2]
