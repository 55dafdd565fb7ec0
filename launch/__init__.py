"""The command-line interface: flag parsing and printing only."""
