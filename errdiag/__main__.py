"""The entry point of `errdiag` and of `python -m errdiag`."""

import gc
import sys


def main() -> None:
    # Collecting among the modules, as they load and again at exit, would take a third of the time
    # of a quick check. The runner turns collection on again before the work starts.
    gc.disable()
    from errdiag._cli import run

    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


if __name__ == "__main__":
    main()
