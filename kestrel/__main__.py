"""`python -m kestrel`, the same as the `kestrel` command."""

from kestrel.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
