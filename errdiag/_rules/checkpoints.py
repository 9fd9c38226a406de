"""The rules of check-ckpt."""

from errdiag._rules.rule import Rule

RULES: tuple[Rule, ...] = ()
