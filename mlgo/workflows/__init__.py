"""A function for each command, which returns its result. Nothing here prints."""
