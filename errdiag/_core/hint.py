"""A hint that knows which of its parts says what to do, so that nothing has to parse it."""

from __future__ import annotations

from errdiag._core.text import uncapitalised


class Hint(str):
    """The text of `sentences`, of which the last is the step to take and may itself be a `Hint`.

    `aside` follows that step after a semicolon. A step that `refers_back`, as with "it", makes
    sense only after the sentence before it.
    """

    next_step: str  # as a clause that can end another sentence
    runs_errdiag: bool  # it names an errdiag command already

    def __new__(
        cls, *sentences: str, aside: str = "", refers_back: bool = False, runs_errdiag: bool = False
    ) -> Hint:
        text, step = " ".join(sentences), sentences[-1]
        self = super().__new__(cls, f"{text.rstrip('.')}; {aside}" if aside else text)
        clauses = (uncapitalised(s.rstrip(".")) for s in sentences[-2 if refers_back else -1 :])
        self.next_step = step.next_step if isinstance(step, Hint) else ": ".join(clauses)
        self.runs_errdiag = runs_errdiag or (isinstance(step, Hint) and step.runs_errdiag)
        return self
