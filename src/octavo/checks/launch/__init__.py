"""Checking a command that launches vLLM. It is only parsed, and never run."""
