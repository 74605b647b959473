"""The checks of one call. To add one, write a ``Check`` in a file of its own, and list it here."""

from devtest.opcheck.checks.autotuning import Autotuning
from devtest.opcheck.checks.call_sequence import CallSequence
from devtest.opcheck.checks.cpu_parity import CpuParity
from devtest.opcheck.checks.deferred_backward import DeferredBackward
from devtest.opcheck.checks.distribution import Distribution
from devtest.opcheck.checks.error_growth import ErrorGrowth
from devtest.opcheck.checks.fake_kernel import FakeKernel
from devtest.opcheck.checks.finite_differences import FiniteDifferences, GradientAtTies
from devtest.opcheck.checks.first_call import FirstCall
from devtest.opcheck.checks.grad_modes import GradModes
from devtest.opcheck.checks.interface import Check
from devtest.opcheck.checks.missing_gradient import MissingGradient
from devtest.opcheck.checks.output_dtypes import OutputDtypes
from devtest.opcheck.checks.second_call import SecondCall, UnwrittenOutput
from devtest.opcheck.checks.side_effects import Aliasing, Mutation, Overruns
from devtest.opcheck.checks.tie_order import TieOrder
from devtest.opcheck.checks.values import Values

CHECKS: tuple[Check, ...] = (
    Overruns(),
    Mutation(),
    Aliasing(),
    Values(),
    ErrorGrowth(),
    TieOrder(),
    Distribution(),
    OutputDtypes(),
    CpuParity(),
    UnwrittenOutput(),
    SecondCall(),
    FakeKernel(),
    CallSequence(),
    FirstCall(),
    Autotuning(),
    GradModes(),
    MissingGradient(),
    FiniteDifferences(),
    GradientAtTies(),
    DeferredBackward(),
)
"""They run in this order, and the first that fails is reported."""
