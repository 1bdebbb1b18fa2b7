"""What was measured, and the SQLite file that keeps it. Standard library only."""
