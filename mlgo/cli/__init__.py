"""The command line: one module a command, for parsing and printing only.

Commands import what they need when they run, so that `--help` and `predict` start at once.
"""
