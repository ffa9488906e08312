"""Text for calibrating and scoring: the built-in sets, users' files, and their tokens."""
