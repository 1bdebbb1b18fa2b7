"""Decision trees, the DotMLGO format, models and cards. Standard library only."""
