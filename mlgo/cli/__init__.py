"""The command line, which only parses and prints.

Each command imports its workflow when it runs, so that `--help` and `predict` start at once.
"""
