"""The HTML report: whether the file is worth shipping, and the evidence."""
