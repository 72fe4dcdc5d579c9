"""The Triton kernels, each beside the function that launches it.

Tensors are padded to a graph's capacity. A kernel reads the count of live rows from the device,
and neither reads nor writes the rest.
"""
