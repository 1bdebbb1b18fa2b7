"""Arm Compute Library: what it obeys, its benchmark programs as a Bench, and their files."""
