"""``devtest migrate``: rewriting imports of torch's framework to imports of devtest.

``source`` finds what one file takes from the framework. ``imports`` finds the files that an import
loads, and ``project`` follows names and classes between them. ``rules`` decides, with ``patches``,
``hidden_tests`` and the tables in ``names``, which names must be kept on torch, and ``rewrite``
changes the imports of the rest. None of these imports torch or runs a file.

For ``--check``, ``check`` compares an ``inventory`` of each file's tests before and after. Each is
made in a process of ``fork_pool`` by ``collector`` or ``pytest_collector``, with ``skip_probe``.
"""
