"""Runs llama.cpp's convert_hf_to_gguf.py once for each list of arguments in a JSON list."""

import json
import sys
from pathlib import Path

folder, calls = Path(sys.argv[1]), json.loads(sys.argv[2])
sys.path[:0] = [str(folder), str(folder / "gguf-py")]

import convert_hf_to_gguf  # noqa: E402
from conversion.base import TextModel  # noqa: E402
from conversion.phi import Phi3MiniModel  # noqa: E402

real = TextModel.get_vocab_base_pre
# The converter knows tokenizers by a hash, and wants a SentencePiece file for some architectures.
TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2" if len(tokenizer) < 300 else real(self, tokenizer)
for name in "_set_vocab_sentencepiece", "_set_vocab_llama_hf":
    setattr(TextModel, name, TextModel._set_vocab_gpt2)
Phi3MiniModel.set_vocab = TextModel._set_vocab_gpt2

for arguments in calls:
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()
