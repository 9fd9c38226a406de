"""Everything that rests on parts of JAX which may change.

- `primitives`: the names and parameters of operations
- `jaxprs`: the form of a traced program, and where its operations come from
- `traces`: taking over the operations that Python code runs
- `calls`: seeing each compilation, and each call of a jitted function
- `stand_ins`, `known_calls`: seeing the calls that JAX dispatches in C++
- `executables`: the same for calls that bypass `jit`

Callers treat any exception from here as "this JAX cannot be looked into", and say so.
`self_check.py` catches a hook that stops working without one.
"""

#: The oldest release that the tests run on, as in pyproject.toml.
OLDEST = (0, 6, 2)
