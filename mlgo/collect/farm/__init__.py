"""Several devices at once: those of one setup make one Bench."""
