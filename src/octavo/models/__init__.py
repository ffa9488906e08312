"""Reading a Hugging Face model and running it one block at a time."""
