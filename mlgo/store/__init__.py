"""What a measurement is, what makes one and where it is kept. Standard library only."""
