"""Our own kernels as a Bench, built and timed in child processes."""
