"""The user's own kernels, as a bench file describes them."""
