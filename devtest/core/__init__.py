"""``TestCase``, its decorators, and everything that happens around one running test.

At import, a decorator only attaches a mark to its test (``marks``, ``skipping``). ``instantiate``
then turns each marked template into variants (``generation``), and ``accounting`` reports the
tests that a file defines but that no runner would find.

At run time, ``TestCase.run`` (``testcase``) gives unittest a ``result_proxy``, which applies the
device's expectations files, seeds the test and restores ``global_state``. A test that passed
still fails if it leaked memory (``leaks``), if one of its threads failed (``background``), or if it
left a device unusable (``devices.faults``).
"""
