"""The checks that ``devtest check`` runs on modules and optimizers.

- ``suites`` has the tests, and generates them for a list of entries.
- ``module_checks`` runs the search of ``check_op`` on each input of a module.
- ``optimizer_checks`` compares the steps of an optimizer with its NumPy reference, on the
  parameters and gradients of ``problems``.
"""
