"""The rules that logs add to those of datasets."""

from errdiag._rules.rule import Rule

RULES: tuple[Rule, ...] = ()
