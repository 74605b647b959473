"""Running tests: the configuration of a run, the supervisor and the workers."""
