format: mobilint
