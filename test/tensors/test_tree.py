import collections
import dataclasses
import types

import pytest
import torch

from devtest.tensors import tree

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Output:
    logits: object
    cache: object


def test_leaves_come_in_order_with_their_paths():
    nested = ([1, None], {"b": torch.Size([2]), "a": Output(3, 4)})
    assert tree.leaves(nested) == [1, None, torch.Size([2]), Output(3, 4)]
    assert tree.leaves(nested, tree.sorted_children) == [1, None, Output(3, 4), 2]
    assert dict(tree.leaves_with_paths(nested[1], tree.all_children)) == {
        ("b", 0): 2,
        ("a", "logits"): 3,
        ("a", "cache"): 4,
    }


def test_a_container_that_holds_itself_is_entered_once():
    loop, visited = [1], []
    loop.append(loop)
    assert list(tree.leaves_with_paths(loop, on_visit=visited.append)) == [((0,), 1)]
    assert visited == [(), (0,), (1,)]
    assert tree.replace_leaves(lambda path, leaf: 2, loop)[0] == 2


def test_a_structure_rebuilds_its_tree():
    nested = ([1, Point(2, 3)], {"k": (), "j": 4})
    structure = tree.structure_of(nested)
    rebuilt = tree.unflatten(structure, map(str, tree.leaves(nested)))
    assert rebuilt == tree.map_leaves(str, nested) == (["1", ("2", "3")], {"k": (), "j": "4"})
    assert rebuilt[0][1].y == "3"
    assert tree.structure_of(rebuilt) == structure
    assert tree.structure_of([1]) != tree.structure_of((1,))


def test_replacing_keeps_types_and_shares_what_is_unchanged():
    old = Output(collections.OrderedDict(a=Point(1, 2)), [3])
    new = tree.replace_leaves(lambda path, x: 9 if path[-1] == 1 else x, old, tree.all_children)
    assert (type(new.logits), new.logits["a"].y, old.logits["a"].y) == (type(old.logits), 9, 2)
    assert new.cache is old.cache


def test_a_plain_tree_has_only_builtin_containers_and_a_limited_depth():
    plain = tree.plain_tree(str, types.MappingProxyType({"a": Point(1, [2])}))
    assert (plain, type(plain), type(plain["a"])) == ({"a": ("1", ["2"])}, dict, tuple)
    with pytest.raises(RecursionError):
        tree.plain_tree(str, [[[1]]], max_depth=2)
