"""The calls into an OpenCL driver: finding devices, building kernels and enqueuing them."""
