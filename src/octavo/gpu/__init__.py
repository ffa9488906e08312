"""Triton kernels, and the self-check that stands before any quick way on a GPU."""
