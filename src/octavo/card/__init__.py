"""The model card: its page, tables and plots, all drawn from the manifest."""
