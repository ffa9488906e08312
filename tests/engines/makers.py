"""Other tools' side of the format tests. This file runs in their environment, where Octavo is not installed.

usage: makers.py REQUESTS.json, a list of {"tool", "source", "out", "ids", and that tool's options}.
Each tool writes a checkpoint to "out", and its own logits for "ids" to "out".logits. "read" only loads "out".
"""

import json
import sys
import traceback
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoRoundConfig, AutoTokenizer

SAMPLES = torch.randint(3, 259, (8, 64), generator=torch.Generator().manual_seed(1))


def llm_compressor(source, out, modifier, rotate=False):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import SpinQuantModifier
    from llmcompressor.utils import load_context

    with load_context():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    recipe = [SpinQuantModifier(rotations=["R1", "R2"])] if rotate else []
    recipe.append(QuantizationModifier(**{"targets": "Linear", "ignore": ["lm_head", "re:.*gate$"]} | modifier))
    data = Dataset.from_dict({"input_ids": SAMPLES.tolist(), "attention_mask": torch.ones_like(SAMPLES).tolist()})
    oneshot(model=model, recipe=recipe, dataset=data, processor=AutoTokenizer.from_pretrained(source))
    model.save_pretrained(out, save_compressed=True)
    with load_context():
        reloaded = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    if modifier.get("scheme") == "MXFP8":
        # Its weights are decoded at the first call, and always to bfloat16, which holds them exactly.
        for layer in reloaded.modules():
            if hasattr(layer, "weight_scale"):
                layer.register_forward_pre_hook(lambda layer, _: setattr(layer.weight, "data", layer.weight.float()))
    return reloaded


def auto_round(source, out, layout, reloads=True, **options):
    from auto_round import AutoRound

    model, tokenizer = AutoModelForCausalLM.from_pretrained(source), AutoTokenizer.from_pretrained(source)
    tool = AutoRound(model, tokenizer, bits=8, iters=0, disable_opt_rtn=True, enable_torch_compile=False, **options)
    rounded = deepcopy(tool.quantize()[0])
    tool.save_quantized(f"{out}-made", format=layout)
    next(Path(f"{out}-made").rglob("config.json")).parent.rename(out)
    return read(source, out) if reloads else rounded.float()


def modelopt(source, out, config, cache=False):
    """It has no loader, so its word is the simulated model that it exports from."""
    from modelopt.torch import quantization
    from modelopt.torch.export import export_hf_checkpoint

    settings = deepcopy(getattr(quantization, config))
    if cache:
        settings["quant_cfg"] += quantization.FP8_KV_CFG["quant_cfg"]

    def quantized():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return quantization.quantize(model, settings, lambda model: model(SAMPLES))

    export_hf_checkpoint(quantized(), export_dir=out)
    AutoTokenizer.from_pretrained(source).save_pretrained(out)
    return quantized()


def read(source, out):
    config = json.loads(Path(out, "config.json").read_text())
    # transformers' usual way into GPTQ needs a GPU.
    options = (
        {"quantization_config": AutoRoundConfig()} if config["quantization_config"]["quant_method"] == "gptq" else {}
    )
    auto = getattr(transformers, config["architectures"][0])
    model, report = auto.from_pretrained(out, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def snippet(source, out, call):
    """A card's call of sentence-transformers. Its token embeddings stand in for logits."""
    from sentence_transformers import SentenceTransformer

    names = {"SentenceTransformer": SentenceTransformer, "AutoRoundConfig": AutoRoundConfig, "folder": out}
    model = eval(call.replace('"DIR"', "folder"), names)
    assert model.encode(["Bees make honey."]).any()
    return lambda ids: SimpleNamespace(logits=model({"input_ids": ids, "attention_mask": ids > 0})["token_embeddings"])


def old_torchao(source, out, config):
    from torchao import quantization

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    quantization.quantize_(
        model.model, getattr(quantization, config)(version=1) if "Float8" in config else getattr(quantization, config)()
    )
    model.config.quantization_config = {"quant_method": "torchao", "quant_type": {"default": {"_type": config}}}
    model.config.save_pretrained(out)
    state, index = model.state_dict(), {}
    for number in 1, 2:
        name, keys = f"pytorch_model-0000{number}-of-00002.bin", list(state)[number - 1 :: 2]
        torch.save({key: state[key] for key in keys}, Path(out, name))
        index |= dict.fromkeys(keys, name)
    Path(out, "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))
    return model


def msmodelslim(source, out, activations):
    from msmodelslim.cli.__main__ import main
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Saver

    def rounding(scope, symmetric=True):
        return {"scope": scope, "dtype": "int8", "symmetric": symmetric, "method": "minmax"}

    schemes = {"weight": rounding("per_channel")} | ({"act": rounding(*activations)} if activations else {})
    text, plan = Path(f"{out}.jsonl"), Path(f"{out}.yaml")
    text.write_text(
        "".join(
            json.dumps({"inputs_pretokenized": "".join(chr(33 + n % 90) for n in row)}) + "\n"
            for row in SAMPLES.tolist()
        )
    )
    spec = {
        "process": [{"type": "linear_quant", "qconfig": schemes, "include": ["*"], "exclude": ["lm_head"]}],
        "runner": "model_wise",
        "save": [{"type": "ascendv1_saver", "part_file_size": 4}],
        "dataset": str(text),
    }
    plan.write_text(json.dumps({"apiversion": "modelslim_v1", "spec": spec}))
    # It has no loader, so its word is the simulated model that it saves from.
    models, finish = [], AscendV1Saver.post_run
    AscendV1Saver.post_run = lambda saver: (finish(saver), models.append(saver.model))[0]
    paths = ["--model_path", source, "--save_path", out, "--config_path", str(plan)]
    sys.argv = ["msmodelslim", "quant", "--device", "cpu", "--model_type", "Qwen3-8B", *paths]
    try:
        main()
    finally:
        AscendV1Saver.post_run = finish
    return models[0].float()


def main():
    for request in json.loads(Path(sys.argv[1]).read_text()):
        tool, ids = globals()[request.pop("tool")], torch.tensor(request.pop("ids"))
        try:
            model = tool(**request)
            with torch.no_grad():
                save_file({"logits": model(ids).logits[0].float()}, f"{request['out']}.logits")
        except Exception:
            Path(f"{request['out']}.error").write_text(traceback.format_exc())


if __name__ == "__main__":
    main()
