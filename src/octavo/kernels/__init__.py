"""Matrix products on 8-bit weights."""
