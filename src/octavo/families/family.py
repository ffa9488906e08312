"""The record that describes an architecture. `known.py` has one for each architecture."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class VllmGap:
    """The old releases of vLLM that lack an architecture."""

    models: str  # what a message calls them
    wrapped: bool  # whether this is about the model in its vision wrapper, or the language model alone
    last_without: str
    first_with: str


@dataclass(frozen=True)
class Family:
    """What Octavo knows of an architecture that cannot be discovered from transformers' own model class."""

    name: str

    # The layer of its vision tower that writes to the residual stream.
    projector: str | None = None
    # Whether our fused CPU kernels may replace its decoder's modules. Attention must then consist of the projections,
    # optional norms of each head, the rotary embedding, softmax and `o_proj`, and a router must take a softmax's top k.
    fused_kernels: bool = False

    # An encoder has no KV cache and no head.
    encoder: bool = False
    gated_mlp: bool = True
    # Its activations can exceed the range of float16.
    overflows_float16: bool = False
    # Whether vLLM reads it in FP8.
    loads_fp8: bool = True
    # A tensor belongs to the vision tower if its name contains one of these.
    vision_names: tuple[str, ...] = ("visual.", "vision_", "embed_vision.", "_projector.", "audio_tower.")
    # Values that its published configs leave out.
    config_defaults: Mapping[str, int | str] = field(default_factory=dict)
    # Positions that count in max_position_embeddings but cannot be used.
    reserved_positions: int = 0
    # Whether vLLM multiplies max_position_embeddings by the factor of the rotary scaling.
    rope_extends_context: bool = True

    # Replacements that turn transformers' tensor names into the ones that vLLM loads.
    renames: tuple[tuple[str, str], ...] = ()
    # vLLM's --tool-call-parser and --reasoning-parser.
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    vllm_gaps: tuple[VllmGap, ...] = ()
    # Whether it was looked up in every release of vLLM that the rules cover, or only in the one that is tested.
    vllm_history: bool = True
    # A part of it that vLLM's CPU backend cannot run, even in float.
    missing_on_cpu: str | None = None
    # llama.cpp's name for it, if Octavo writes it as GGUF.
    gguf_architecture: str | None = None
    # Its embedders were trained with an instruction before each query.
    instructed_queries: bool = False
