"""Writes a random bfloat16 model for a config.json, one module at a time, with SmolLM2's tokenizer or bytes."""

import json
from pathlib import Path

import common
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers


def byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("layers", type=int)
    parser.add_argument("--bytes", action="store_true", help="use a byte-level tokenizer, and download nothing")
    parser.add_argument("--device", default="cpu", help="where to draw the weights")
    args = parser.parse_args()

    raw = json.loads(args.config.read_text())
    text = raw.get("text_config", raw)
    text["num_hidden_layers"] = args.layers
    if "layer_types" in text:
        text["layer_types"] = text["layer_types"][: args.layers]
    args.out.mkdir()
    tokenizer = byte_tokenizer() if args.bytes else transformers.AutoTokenizer.from_pretrained(common.SMOLLM)
    tokenizer.save_pretrained(args.out)
    (args.out / "config.json").write_text(json.dumps(raw))
    config = transformers.AutoConfig.from_pretrained(args.out)
    with torch.device("meta"):
        model = getattr(transformers, raw["architectures"][0])._from_config(config, dtype=torch.bfloat16)

    torch.manual_seed(0)
    index = {}
    for number, (prefix, module) in enumerate(model.named_modules()):
        tied = module is model.get_output_embeddings() and config.tie_word_embeddings
        if tied or not list(module.parameters(recurse=False)):
            continue
        module.to_empty(device=args.device, recurse=False)
        # A router is initialised by its parent, which is not in memory with it.
        if type(module).__name__.endswith("Router"):
            module.weight.data.normal_(std=0.02)
        owner = model.model.visual if "visual" in prefix else model.get_decoder()
        owner._init_weights(module)
        tensors = {name: value.data for name, value in module.named_parameters(prefix, recurse=False)}
        # This is GPT-2's initialisation. Without it, a deep random model amplifies errors more than a trained one.
        for name, value in tensors.items():
            if name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
                value /= (2 * args.layers) ** 0.5
        file = f"model-{number:05}.safetensors"
        save_file(tensors, args.out / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
        module.to_empty(device="meta", recurse=False)
    (args.out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


if __name__ == "__main__":
    main()
