"""Watches the steps of a JAX job. Importing the package loads no framework.

- `compiled`, `eager`: the hooks that see each call
- `outline`, `programs`: what a called program does, and what its arrays are named
- `training`: which calls make a step, and the sampled checks, which `checks` passes on
- `indices`: those out of range that spoil no value
- `rates`: the learning rate of optax, for the curves
- `tape`, `inquest`, `rows`: running a step that went bad again, for its line and its sample
"""

from __future__ import annotations

from errdiag._checks.run.inside.parts import Parts


def install(parts: Parts) -> None:
    """Called at the end of the user's `import jax`."""
    from errdiag._checks.run.inside.for_jax import compiled, eager, job
    from errdiag._checks.run.inside.for_jax.training import JaxSteps

    training = JaxSteps(parts.recorder, parts.steps)
    training.hooks.guarded(compiled.install)(training)
    parts.recorder.hooks("Gradients that are taken outside jit").guarded(eager.install)(training)
    job.install(parts, training)
