"""The GPU back end: Triton kernels, replayed as CUDA graphs."""
