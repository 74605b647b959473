"""Write a test once, run it on every device, dtype and operator, and trust the verdict.

Every public name is listed in ``__init__.pyi`` and loaded on first use.

The marker PYTEST_DONT_REWRITE stops pytest from warning when a file imports devtest and then calls
``pytest.main``.
"""

import gc
import sys

import lazy_loader

from devtest._base import missing_names, settings

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise missing_names.error(name, __all__, caller=sys._getframe().f_back)
    # A garbage collection would walk all of torch, which takes longer than the imports themselves.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _load(name)
    except (AttributeError, ImportError) as cause:
        # Python would take an AttributeError to mean that devtest has no such name.
        raise missing_names.loading_error(name, cause) from cause
    finally:
        if was_collecting:
            gc.enable()


# A test file that fails on import never reaches run_tests, and must not leave a passing report.
if any(word.partition("=")[0] in ("--junit", "--events", "--html") for word in sys.argv[1:]):
    from devtest.runner import startup

    startup.invalidate_reports_at_exit()

# The simulator must be enabled before the program's own code asks torch which devices there are.
_simulations = settings.values_in_arguments(sys.argv[1:], settings.SIMULATE_OPTION.flag)
if _simulations or settings.env_text(settings.SIMULATE_KEY):
    from devtest.runner import startup

    startup.start_simulation(_simulations)

_devices = settings.devices_in_arguments(sys.argv[1:])
if settings.SIM in _devices + settings.devices_in_environment():
    from devtest.runner import startup

    startup.start_sim_if_safe(_devices)
