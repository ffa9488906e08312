"""Reading sizes from a config that has not been validated, under any of their spellings."""

from dataclasses import dataclass
from typing import Any

from octavo.checkpoint.source import MAX_MODULES
from octavo.errors import OctavoError

MAX_SIZE = 1 << 40

_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "emb_dim", "vt_hidden_size"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "decoder_layers", "vt_num_hidden_layers"),
    "num_attention_heads": (
        "n_head",
        "n_heads",
        "num_heads",
        "attention_heads",
        "decoder_attention_heads",
        "vt_num_attention_heads",
    ),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "multi_query_group_num", "num_attention_groups"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "vt_intermediate_size"),
    "head_dim": ("attention_head_dim",),
    "max_position_embeddings": ("n_positions",),
    "sliding_window_pattern": ("global_attn_every_n_layers",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts"),
    "moe_intermediate_size": ("expert_ffn_hidden_size",),
    "shared_expert_intermediate_size": ("moe_shared_expert_intermediate_size", "shared_intermediate_size"),
    "intermediate_size_mlp": ("dense_intermediate_size", "block_ff_dim", "prefix_dense_intermediate_size"),
    "moe_latent_size": ("routed_expert_hidden_size",),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "num_nextn_predict_layers": ("mtp_num_hidden_layers",),
    "mamba_num_heads": ("mamba_n_heads",),
    "mamba_head_dim": ("mamba_d_head",),
    "n_groups": ("mamba_n_groups",),
    "ssm_state_size": ("mamba_d_state",),
    "conv_kernel": ("mamba_d_conv",),
    "expand": ("mamba_expand",),
}
# Some configs give these for each block. Their mean gives the same total.
_PER_BLOCK = "intermediate_size", "moe_intermediate_size", "num_experts"


@dataclass(frozen=True)
class Sizes:
    name: str
    config: dict[str, Any]

    def get(self, key: str, default: int = 0) -> int:
        value = next(filter(None, map(self.config.get, (key, *_SPELLINGS.get(key, ())))), default)
        if isinstance(value, list) and key in _PER_BLOCK:
            return sum(self._checked(key, size) for size in value[:MAX_MODULES]) // len(value[:MAX_MODULES])
        return self._checked(key, value)

    def _checked(self, key: str, value: Any) -> int:
        limit = MAX_MODULES if key.endswith("layers") else MAX_SIZE
        if type(value) not in (int, float) or not 0 <= value <= limit or value % 1:
            raise OctavoError(
                f"{key} in the config of {self.name} is {str(value)[:40]!r}, not a whole number up to {limit:,}. "
                "Repair the config."
            )
        return int(value)

    def need(self, key: str) -> int:
        if not (value := self.get(key)):
            remedy = "Give the config.json of a language model that an engine serves."
            raise OctavoError(f"The config of {self.name} has no {key}, which a plan needs. {remedy}")
        return value

    def listed(self, key: str) -> list[Any]:
        """Empty unless the value is a list, or a pattern with a character for each block."""
        value = self.config.get(key)
        return list(value[:MAX_MODULES]) if isinstance(value, list | str) else []

    def of_block(self, key: str, index: int) -> Any:
        """A block's entry in a list, or None without one."""
        values = self.config.get(key)
        return values[index % len(values)] if values and isinstance(values, list | str) else None

    def size_of_block(self, key: str, index: int) -> int:
        return self._checked(key, self.of_block(key, index) or 0)

    def part(self, key: str) -> "Sizes":
        """A config within this one, which is empty if there is none."""
        value = self.config.get(key)
        return Sizes(self.name, value if isinstance(value, dict) else {})
