"""Tests that run as several processes, called ranks.

The process that the runner started is the parent. It runs ``setUp`` (``case``), chooses where the
ranks meet (``rendezvous``), starts them (``ranks``), and combines what they report (``results``).
Under torchrun there is one parent for each rank, and the parents stay in step (``torchrun``).
"""
