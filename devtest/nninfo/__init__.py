"""Descriptions of modules and optimizers, and the decorators that generate tests from them.

- ``module_info`` has ``ModuleInfo``, its inputs and ``@modules``.
- ``optimizer_info`` has ``OptimizerInfo``, its inputs and ``@optims``.
- ``entry`` has what the two share: rules for skips, known defects, and the axis of tests.
- ``arguments`` converts and describes arguments.
- ``tensor_tracker`` compares two optimizers step by step.
"""
