"""The ``ModuleInfo`` entries for torch's own modules, with one file for each family.

Entries are written with the helpers in ``shorthand``. The reference of each is its documented
formula in elementary operators, such as indexing, sums and products, and never the operator that
the module calls. Autograd then gives independent gradients too.
"""

from devtest.moduledb import (
    activation,
    attention,
    convolution,
    dropout,
    linear,
    losses,
    normalization,
    pooling,
    recurrent,
    reshaping,
)
from devtest.nninfo.module_info import ModuleInfo

_FAMILIES = (
    *(activation, attention, convolution, dropout, linear),
    *(losses, normalization, pooling, recurrent, reshaping),
)

module_db: list[ModuleInfo] = sorted(
    (info for family in _FAMILIES for info in family.MODULES), key=lambda info: info.name
)

for _info in module_db:
    _info._is_in_database = True
