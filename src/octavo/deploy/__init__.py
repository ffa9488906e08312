"""What an engine will do with a model, worked out from its config. Nothing here imports torch."""
