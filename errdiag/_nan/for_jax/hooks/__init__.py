"""Everything that rests on parts of JAX which may change.

- `primitives`: the names and parameters of operations
- `jaxprs`: the form of a traced program, and where its operations come from
- `traces`: taking over the operations that Python code runs
- `calls`: seeing each compilation, and each call of a jitted function
- `executables`: the same for calls that bypass `jit`

Callers treat any exception from here as "this JAX cannot be looked into", and say so.
`self_check.py` catches a hook that stops working without one.
"""

from errdiag._nan.for_jax.hooks.calls import (
    CallObserver,
    CompiledCall,
    has_run,
    listen_to_compilation,
    observe_compiled_calls,
)
from errdiag._nan.for_jax.hooks.executables import prepare
from errdiag._nan.for_jax.hooks.jaxprs import (
    Call,
    Cond,
    Program,
    Scan,
    Scope,
    ShardMap,
    While,
    all_equations,
    bind_as_written,
    bind_unsharded,
    compile_pruned,
    is_array_type,
    is_literal,
    programs_in,
    structure_of,
    weakly_typed,
)
from errdiag._nan.for_jax.hooks.traces import intercepting, result_shardings, without_mesh

#: The oldest release that the tests run on, as in pyproject.toml.
OLDEST = (0, 6, 2)

__all__ = [
    "OLDEST",
    "Call",
    "CallObserver",
    "CompiledCall",
    "Cond",
    "Program",
    "Scan",
    "Scope",
    "ShardMap",
    "While",
    "all_equations",
    "bind_as_written",
    "bind_unsharded",
    "compile_pruned",
    "has_run",
    "intercepting",
    "is_array_type",
    "is_literal",
    "listen_to_compilation",
    "observe_compiled_calls",
    "prepare",
    "programs_in",
    "result_shardings",
    "structure_of",
    "weakly_typed",
    "without_mesh",
]
