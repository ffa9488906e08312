"""The quantize job, from source files to a verified folder."""
