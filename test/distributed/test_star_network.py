"""The network between torchrun's processes, with threads in their place."""

import random
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from devtest.distributed.rendezvous import listen
from devtest.distributed.torchrun import StarNetwork

LONG = 60


def star(size, before_connecting=lambda address: None):
    nodes = [StarNetwork(rank, size) for rank in range(size)]
    listener, token = listen("127.0.0.1"), secrets.token_hex(16)
    with listener:
        before_connecting(listener.getsockname())
        for node in nodes[1:]:
            node.connect(listener.getsockname(), token, LONG)
        nodes[0].accept_peers(listener, token, LONG)
    return nodes


@pytest.mark.parametrize("seed", range(20))
def test_all_who_remain_get_the_same_answers(seed):
    rng = random.Random(seed)
    size, rounds = rng.randint(1, 5), 6
    lives = [rounds] + [rng.randint(0, rounds + 2) for _ in range(size - 1)]
    abort = [[rng.random() < 0.3 for _ in range(rounds)] for _ in range(size)]
    nodes = dict(enumerate(star(size)))

    def live(rank):
        node, turns = nodes.pop(rank), range(min(lives[rank], rounds))
        return [node.all_gather([rank, n], LONG, abort=abort[rank][n]) for n in turns]

    expected = [[[r, n] if n < lives[r] else None for r in range(size)] for n in range(rounds)]
    with ThreadPoolExecutor(size) as pool:
        assert list(pool.map(live, range(size))) == [expected[:life] for life in lives]


def test_an_abort_passes_through_rank_0_and_lasts_for_one_all_gather():
    nodes = star(3)
    with ThreadPoolExecutor(3) as pool:
        pool.submit(nodes[0].all_gather, "a", LONG)
        pool.submit(nodes[1].all_gather, "b", LONG, abort=True)
        deadline = time.monotonic() + LONG
        while not nodes[2].is_aborted():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        assert nodes[2].all_gather("c", LONG) == ["a", "b", "c"]
    assert not any(node.is_aborted() for node in nodes)


def test_a_silent_rank_is_dropped_and_finds_itself_alone():
    leader, late = star(2)
    assert leader.all_gather("a", 0.01) == ["a", None]
    assert late.all_gather("b", LONG) == [None, "b"]


def test_a_caller_without_the_token_takes_no_place():
    def stray_call(address):
        with socket.create_connection(address) as stray:
            stray.sendall(b"stale 1\n")

    leader, other = star(2, stray_call)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(other.all_gather, "b", LONG)
        assert leader.all_gather("a", LONG) == ["a", "b"]
