"""What Octavo knows of SGLang, all of which was read in its source."""
