"""Each command's result as text, for the terminal and for a notebook."""
