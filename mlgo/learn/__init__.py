"""From a table of times to trees, with honest scores."""
