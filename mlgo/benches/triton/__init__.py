"""The autotuned kernels of a user's Triton program, each as a bench."""
