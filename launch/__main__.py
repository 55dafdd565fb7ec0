"""Runs the `saljax` command as `python -m launch`."""

from .dispatch import main

if __name__ == "__main__":
    main()
