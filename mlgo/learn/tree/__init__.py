"""The steps from a table of regrets to one small tree and its pins."""
