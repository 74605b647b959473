"""``run_tests``: read the command line, select tests, run them and sum up."""
