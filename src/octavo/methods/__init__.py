"""Float weights to equivalent float weights (smooth), and to codes (rtn)."""
