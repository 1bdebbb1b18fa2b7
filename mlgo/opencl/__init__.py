"""Our GEMM kernels: what to build and how to launch it, and the driver calls that do so."""
