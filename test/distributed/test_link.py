"""The star between torchrun's processes, with threads in their place."""

import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from devtest.distributed.link import Link, listen

LONG = 60


def star(size, before_dialling=lambda address: None):
    links = [Link(rank, size) for rank in range(size)]
    listener, token = listen(loopback="127.0.0.1")
    with listener:
        before_dialling(listener.getsockname())
        for link in links[1:]:
            link.dial(listener.getsockname(), token, LONG)
        links[0].admit(listener, token, LONG)
    return links


@pytest.mark.parametrize("seed", range(20))
def test_all_who_remain_get_the_same_answers(seed):
    chance = random.Random(seed)
    size, rounds = chance.randint(1, 5), 6
    lives = [rounds] + [chance.randint(0, rounds + 2) for _ in range(size - 1)]
    urgent = [[chance.random() < 0.3 for _ in range(rounds)] for _ in range(size)]
    links = dict(enumerate(star(size)))

    def live(rank):
        link, turns = links.pop(rank), range(min(lives[rank], rounds))
        return [link.exchange([rank, n], LONG, urgent=urgent[rank][n]) for n in turns]

    truth = [[[r, n] if n < lives[r] else None for r in range(size)] for n in range(rounds)]
    with ThreadPoolExecutor(size) as pool:
        assert list(pool.map(live, range(size))) == [truth[:life] for life in lives]


def test_an_alarm_passes_through_rank_0_and_lasts_for_one_exchange():
    links = star(3)
    with ThreadPoolExecutor(3) as pool:
        pool.submit(links[0].exchange, "a", LONG)
        pool.submit(links[1].exchange, "b", LONG, urgent=True)
        deadline = time.monotonic() + LONG
        while not links[2].is_alarmed():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        assert links[2].exchange("c", LONG) == ["a", "b", "c"]
    assert not any(link.is_alarmed() for link in links)


def test_a_silent_rank_is_dropped_and_finds_itself_alone():
    leader, late = star(2)
    assert leader.exchange("a", 0.01) == ["a", None]
    assert late.exchange("b", LONG) == [None, "b"]


def test_a_caller_without_the_token_takes_no_place():
    def stray_call(address):
        with socket.create_connection(address) as stray:
            stray.sendall(b"stale 1\n")

    leader, other = star(2, stray_call)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(other.exchange, "b", LONG)
        assert leader.exchange("a", LONG) == ["a", "b"]
