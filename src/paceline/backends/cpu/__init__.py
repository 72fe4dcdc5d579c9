"""The CPU back end: generated vector kernels, replayed by a standing team of threads."""
