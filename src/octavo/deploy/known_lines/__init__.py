"""The errors and warnings of vLLM and SGLang that Octavo can explain, by topic."""
