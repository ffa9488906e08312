"""Fused `forward` methods for whole blocks and for their norms, attention, MLPs and experts, on the CPU.

In decoding, the dozens of small torch operations around the matmuls take as long as the matmuls. Here each module is a
few native calls. It keeps its class, children and parameters, and its own `forward` runs whenever ours could differ.
"""
