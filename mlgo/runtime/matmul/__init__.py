"""Runs a chosen config on the caller's arrays."""
