"""``OpInfo``, which describes an operator, and ``@ops``, which generates tests from it.

- ``info`` has ``OpInfo``, and ``families`` its unary, binary and reduction subclasses.
- ``sample_input`` has the arguments of one call, and ``calls`` the helpers that make a call.
- ``ops_decorator`` has ``@ops``, and ``skips`` the rules for skips and expected failures.
- ``dtype_support`` finds out which dtypes an operator has kernels for.
- ``torch_adapter`` converts the ``OpInfo`` objects of torch's own framework.
"""
