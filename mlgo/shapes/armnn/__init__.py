"""What Arm NN's profiler prints: the layers of a network, and their times."""
