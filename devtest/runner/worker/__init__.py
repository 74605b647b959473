"""Collecting tests and running them: in this process, or as a worker of a supervisor."""
