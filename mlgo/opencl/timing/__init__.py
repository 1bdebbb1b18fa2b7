"""Timing one plan on an open device, and checking its product."""
