"""Tests that run as several processes, called ranks.

The process that the runner started is the parent. It runs ``setUp`` (``case``), chooses where the
ranks meet (``rendezvous``), starts them (``pool``), and combines what they report (``results``).
A rank (``ranks``) is a fork of a process that has imported torch (``server``), or the test's module
too (``template``). Under torchrun there is one parent for each rank, and the parents stay in step
(``torchrun``).

``dtensor``, ``local_tensor``, ``fsdp`` and ``dynamo`` build the base classes for those parts of
torch on ``case``. They import those parts only inside functions, since that takes a second.
"""
