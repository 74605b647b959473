"""Code that every layer shares. Nothing here imports torch.

- ``settings`` has the options of a run, ``events`` its results, and ``running_test`` the state of
  the current test. ``rerun_command`` builds the command that repeats a test.
- ``fileio`` finds and writes files, and ``parsing`` reads JSON and TOML.
- ``processes`` starts and stops workers and ranks, with the help of ``forkserver_preload``.
  ``call_journal`` names the call of an operator that killed one.
- ``simulation`` describes simulated GPUs, and ``simulation_errors`` has their exceptions.
  ``simulation_state`` enables them in each process, through ``python_startup`` and
  ``import_hooks``.
- ``introspection`` inspects functions and source files.
- ``missing_names`` explains a name that ``devtest`` lacks.
"""

import os

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
