"""Shape CSVs and timing tables, read as people save them. Standard library only."""
