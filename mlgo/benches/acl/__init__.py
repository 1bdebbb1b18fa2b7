"""Arm Compute Library as a Bench, on this machine or on a board or phone."""
