"""Which cells to measure next, within a budget."""
