"""What to measure next, and on which devices."""
