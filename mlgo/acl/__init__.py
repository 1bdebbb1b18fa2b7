"""What we know of Arm Compute Library: its names for GPUs, what it obeys, and its files."""
