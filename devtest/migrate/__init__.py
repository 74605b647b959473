"""``devtest migrate``: rewriting imports of torch's framework to imports of devtest.

``source`` finds what one file takes from the framework, and ``project`` follows imports between
files. ``rules`` decides, with the tables in ``names``, which names must be kept on torch, and
``rewrite`` changes the imports of the rest. Nothing here imports torch or runs a file.
"""
