import socket
from unittest import mock

import pytest

import devtest


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def test_a_free_port_can_be_bound():
    port = devtest.find_free_port()
    with socket.create_server(("localhost", port)) as server:
        assert server.getsockname()[1] == port


def test_a_taken_port_is_retried_ten_times():
    taken = RuntimeError("code: -98, message: address already in use")
    assert devtest.retry_on_connect_failures(mock.Mock(side_effect=[taken] * 9 + [7]))() == 7
    with pytest.raises(RuntimeError, match=r"Failing after 10 retries with error: code: -98"):
        devtest.retry_on_connect_failures(mock.Mock(side_effect=[taken] * 10 + [7]))()


def test_other_errors_are_retried_only_if_named():
    outcomes = [RuntimeError("a real bug"), 7]
    with pytest.raises(RuntimeError, match="a real bug"):
        devtest.retry_on_connect_failures(mock.Mock(side_effect=outcomes))()
    retry = devtest.retry_on_connect_failures(connect_errors=(devtest.CONNECT_TIMEOUT, "bug"))
    assert retry(mock.Mock(side_effect=outcomes))() == 7
