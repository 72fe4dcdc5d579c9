"""Tensor parallelism: several processes, the ranks, each hold a part of every layer."""
