"""Running tests, either in this process or on supervised workers.

Every mode starts from one ``RunConfig``, and ``session.py`` turns that into reports and an exit
status. ``supervisor/`` distributes tests to workers and never imports torch. ``worker/`` collects
and executes tests. ``cli/script.py`` uses the same code to run ``python test_foo.py`` in one
process.
"""
