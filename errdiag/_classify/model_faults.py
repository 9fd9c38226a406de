"""Mistakes in model code that JAX and PyTorch report in their own words."""

from errdiag._classify.signature import Signature

SIGNATURES: tuple[Signature, ...] = ()
