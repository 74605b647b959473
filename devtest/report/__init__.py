"""Reports: the listeners that turn a run's events into console output, files and an exit status.

``reporter.RunReporter`` is the entry point, and passes each event on to the other modules.
"""
