"""Runs the `saljax` command as `python -m saljax`."""

import runpy

if __name__ == "__main__":
    runpy.run_module("saljax_launch", run_name="__main__")
