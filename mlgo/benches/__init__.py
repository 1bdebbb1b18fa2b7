"""The things that time cells. `opening` is the one place that chooses among them."""
