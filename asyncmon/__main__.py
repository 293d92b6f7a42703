"""`python -m asyncmon`."""

from asyncmon.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
