"""How to run a config on a problem, worked out with no driver. Standard library only."""
