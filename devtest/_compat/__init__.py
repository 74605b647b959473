"""Every use of a private API of torch, unittest, pytest, multiprocessing and CPython.

A new release of one of them needs a change here and nowhere else. Only ``devtest.sim`` keeps its
own. Modules whose names start with ``torch_`` import torch, and the others do not.
"""
