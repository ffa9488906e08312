"""The layers of a decoder block, from the config. Biases and the norms of heads are too small to count."""

from collections import Counter
from dataclasses import dataclass, field, replace
from math import ceil

from octavo.deploy.block_kinds import Mixers
from octavo.deploy.config_sizes import Sizes
from octavo.deploy.shape import CacheKind, Linear, Recurrent, Shape


@dataclass
class Block:
    """Its fields mean what `Shape`'s do."""

    linears: Counter[Linear] = field(default_factory=Counter)
    divided: int = 0
    replicated: int = 0
    indexer_bytes: int = 0

    def add(self, name: str, n: int, k: int, splits_inputs: bool = False) -> None:
        self.linears[Linear(name, n, k, splits_inputs)] += 1

    @property
    def parameters(self) -> int:
        return self.divided + self.replicated + sum(layer.n * layer.k * count for layer, count in self.linears.items())


def block_of(sizes: Sizes, shape: Shape, index: int, mixers: Mixers, mlp: str | None, shares_kv: bool) -> Block:
    """`mlp` is "dense", "sparse" or "both". A block may lack that, or lack a layer that mixes tokens."""
    block = Block(replicated=shape.hidden * (bool(mixers) + bool(mlp)))
    for kind in mixers:
        if kind == "state" and shape.recurrent:
            _add_recurrent(block, sizes, shape.recurrent, shape.hidden)
        elif sizes.get("num_mem_blocks"):
            _add_adapters(block, sizes, shape)
        elif sizes.get("kv_lora_rank"):
            _add_latent_attention(block, sizes, shape, index)
        else:
            _add_attention(block, sizes, shape, index, kind, shares_kv)
    if mlp in ("sparse", "both"):
        _add_experts(block, sizes, shape)
    if mlp in ("dense", "both"):
        doubled = shares_kv and sizes.config.get("use_double_wide_mlp")
        _add_mlp(block, shape, _dense_width(sizes, shape) * (2 if doubled else 1))
    if width := sizes.get("hidden_size_per_layer_input"):
        block.add("per_layer_input_gate", width, shape.hidden)
        block.add("per_layer_projection", shape.hidden, width)
        block.divided += width * (sizes.get("vocab_size_per_layer_input", shape.vocabulary) + shape.hidden)
    return block


def shared_parameters(sizes: Sizes, shape: Shape) -> int:
    """Those of Zamba2's blocks of attention and MLP, which stay in float because several layers use them."""
    hidden, kv = shape.hidden, shape.kv
    attention = 2 * hidden * (shape.heads * kv.width + kv.count * kv.pair) + shape.heads * kv.width * hidden
    return sizes.get("num_mem_blocks") * (attention + 3 * hidden * _dense_width(sizes, shape))


def _add_adapters(block: Block, sizes: Sizes, shape: Shape) -> None:
    """What a block of Zamba2 has of its own beside the shared one: low-rank adapters, and a projection."""
    hidden, rank = shape.hidden, sizes.get("adapter_rank", 128)
    block.add("linear", hidden, hidden)
    block.divided += rank * (hidden + 2 * _dense_width(sizes, shape))
    if sizes.config.get("use_shared_attention_adapter"):
        block.divided += 3 * rank * 4 * hidden


def _add_attention(block: Block, sizes: Sizes, shape: Shape, index: int, kind: CacheKind, shares_kv: bool) -> None:
    kv, heads = shape.kv_of(kind), sizes.size_of_block("num_attention_heads_per_layer", index) or shape.heads
    # A gate on the outputs is as large as the queries, and is fused with them.
    queries = heads * kv.width * (2 if sizes.config.get("attn_output_gate") else 1)
    if shares_kv:
        block.add("q_proj", queries, shape.hidden)
    else:
        block.add("qkv_proj", queries + kv.count * kv.pair, shape.hidden)
    block.add("o_proj", shape.hidden, heads * (kv.value_width or kv.width), True)


def _add_latent_attention(block: Block, sizes: Sizes, shape: Shape, index: int) -> None:
    hidden, rank = shape.hidden, sizes.get("q_lora_rank")
    keys, values = sizes.get("qk_nope_head_dim"), sizes.get("v_head_dim", shape.kv.width)
    queries = shape.heads * (keys + sizes.get("qk_rope_head_dim"))
    latent = sizes.get("kv_lora_rank") + sizes.get("qk_rope_head_dim")
    block.add("fused_qkv_a_proj" if rank else "kv_a_proj_with_mqa", rank + latent, hidden)
    block.add("q_b_proj" if rank else "q_proj", queries, rank or hidden)
    block.add("o_proj", hidden, shape.heads * values, True)
    block.divided += sizes.get("kv_lora_rank") * shape.heads * (keys + values)
    if (width := sizes.get("index_head_dim")) and sizes.of_block("indexer_types", index) != "shared":
        heads = sizes.get("index_n_heads")
        block.replicated += heads * width * rank + (width + heads) * hidden
        # Its keys are in FP8, with a float32 scale for every 128.
        block.indexer_bytes = width + width // 128 * 4


def _add_recurrent(block: Block, sizes: Sizes, mixer: Recurrent, hidden: int) -> None:
    heads = mixer.values
    if mixer.name == "DeltaNet":
        block.add("in_proj_qkvz", mixer.channels + mixer.width, hidden)
        block.replicated += 2 * heads.count * hidden
    elif mixer.name == "Mamba-1":
        block.add("in_proj", 2 * mixer.width, hidden)
        # These are x_proj, dt_proj and A.
        block.divided += mixer.width * (2 * sizes.get("mamba1_rank") + 3 * mixer.keys.width)
    elif mixer.name == "KDA":
        block.add("in_proj_qkvgfab", mixer.channels + heads.count + heads.width, hidden)
        block.add("g_a_proj", heads.width, hidden)
        block.add("g_b_proj", mixer.width, heads.width)
        block.add("f_b_proj", mixer.width, heads.width)
    else:
        block.add(
            "in_proj", mixer.channels + mixer.width + heads.count if mixer.name == "Mamba" else 3 * hidden, hidden
        )
    block.add("out_proj", hidden, mixer.width, True)
    block.replicated += mixer.channels * mixer.kernel


def _add_experts(block: Block, sizes: Sizes, shape: Shape) -> None:
    count, hidden = shape.experts, sizes.get("moe_latent_size", shape.hidden)
    width = sizes.get("moe_intermediate_size", sizes.get("intermediate_size", 4 * shape.hidden))
    for layer in _mlp(shape, hidden, width, routed=True):
        block.linears[layer] += count
    block.replicated += count * shape.hidden
    if sizes.get("moe_latent_size"):
        block.add("fc1_latent_proj", hidden, shape.hidden)
        block.add("fc2_latent_proj", shape.hidden, hidden)
    shared_width = sizes.get("shared_expert_intermediate_size", sizes.get("n_shared_experts") * width)
    _add_mlp(block, shape, shared_width, shared=True)


def _add_mlp(block: Block, shape: Shape, width: int, shared: bool = False) -> None:
    if width:
        block.linears.update(replace(layer, shared=shared) for layer in _mlp(shape, shape.hidden, width, routed=False))


def _mlp(shape: Shape, hidden: int, width: int, routed: bool) -> tuple[Linear, Linear]:
    parent = "experts." if routed else ""
    name, outputs = ("gate_up_proj", 2 * width) if shape.family.gated_mlp else ("up_proj", width)
    return Linear(parent + name, outputs, hidden, False, routed), Linear(
        f"{parent}down_proj", hidden, width, True, routed
    )


def _dense_width(sizes: Sizes, shape: Shape) -> int:
    width = sizes.get("intermediate_size_mlp", sizes.get("intermediate_size", 4 * shape.hidden))
    if not sizes.config.get("block_auto_adjust_ff_dim"):
        return width
    # LFM2's config gives the width that an MLP without a gate would have.
    step = sizes.get("block_multiple_of", 256)
    return step * ceil(2 * width // 3 / step)
