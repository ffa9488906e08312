"""Comparing a checkpoint with its original, and reporting the result."""
