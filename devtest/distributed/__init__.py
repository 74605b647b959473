"""Tests that run as several processes, called ranks.

The process that the runner started is the parent. It runs ``setUp`` (``case``), starts the ranks
(``pool``), each of which runs the test body (``rank``), and combines what they report
(``results``). Under torchrun there is one parent for each rank, and the parents keep in step
(``torchrun``, ``rendezvous``).
"""
