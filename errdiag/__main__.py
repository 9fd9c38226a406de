"""`python -m errdiag`."""

from errdiag._cli import main

if __name__ == "__main__":
    main()
