"""Checkpoint layouts: what each can hold, and how it is written and read."""
