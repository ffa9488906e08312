"""What a loaded model does differently on the CPU during `generate`, where it knows how its outputs will be used.

transformers' own loop still runs. Within it, a long prompt goes through in chunks, the KV cache is compact, each step
is one native call, and the head is screened. Each of these is left out wherever the caller could see a difference.
The number of threads also follows the cores that are free.
"""

from collections.abc import Iterator
from contextvars import ContextVar, copy_context
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList
from transformers.generation import GenerationMode
from transformers.modeling_outputs import MoeModelOutputWithPast

from octavo import _native
from octavo.models.model import Model
from octavo.runtime import token_choice
from octavo.runtime.contention import ThreadChooser
from octavo.runtime.fused.decoder_stack import DecoderStack
from octavo.runtime.fused.overrides import CACHE_ARGUMENTS, Lasting, Override, cache_of, has_hooks
from octavo.runtime.kv_cache import CompactCache
from octavo.runtime.modules import untraced
from octavo.runtime.screening import SELECTION
from octavo.util.devices import CPU

# A prompt goes through the model this many tokens at a time, counting all sequences. That bounds its activations.
CHUNK_TOKENS = 1024
_MIN_CHUNK_LENGTH = 64
_TEXT_ARGUMENTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "return_dict"}
_TEXT_ARGUMENTS |= {"logits_to_keep", *CACHE_ARGUMENTS}
# These make RoPE depend on the last position of each call, so chunks would get other angles.
_LENGTH_DEPENDENT_ROPE = "dynamic", "longrope"


@dataclass
class _Request:
    """One call of `generate`."""

    model: Any
    may_screen: bool
    caller_has_cache: bool
    cache: Any = None  # if `generate` made it, and the prompt is only text
    may_chunk: bool = False
    stack: DecoderStack | None = None
    has_started: bool = False


_REQUEST: ContextVar[_Request | None] = ContextVar("request", default=None)


def screens(model: Model) -> bool:
    """An unknown architecture may do anything to the head's output. Those with fused kernels keep its order."""
    return _is_cpu_decoder(model) and bool(model.family and model.family.fused_kernels)


def _is_cpu_decoder(model: Model) -> bool:
    return model.device == CPU and model.kind == "generator" and not model.is_seq2seq


def install(model: Model, loaded: Any) -> None:
    if not _is_cpu_decoder(model) or not hasattr(loaded, "_get_logits_processor"):
        return
    _override_generate(loaded, screens(model))
    if screens(model):
        decoder = loaded.get_submodule(model.blocks[-1].rsplit(".", 2)[0])
        decoder.forward = _DecoderForward(decoder)


def _override_generate(loaded: Any, may_screen: bool) -> Any:
    loaded.generate, loaded._get_logits_processor = _Generate(loaded, may_screen), _Configure(loaded)
    return loaded


def is_installed(loaded: nn.Module) -> bool:
    return isinstance(vars(loaded).get("generate"), _Generate)


class _Generate(Lasting):
    def __init__(self, module: nn.Module, may_screen: bool) -> None:
        super().__init__(module)
        self.may_screen = may_screen

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.module() or _override_generate(copy(self.spare), self.may_screen)
        # The settings of a request end with this context, and other threads do not see them.
        return copy_context().run(self._generate, model, args, kwargs)

    def _generate(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_other_loop = len(args) > 2 or any(kwargs.get(name) for name in ("assistant_model", "custom_generate"))
        _REQUEST.set(None if has_other_loop else _Request(model, self.may_screen, cache_of(kwargs) is not None))
        SELECTION.set(None)
        threads = torch.get_num_threads()
        try:
            return type(model).generate(model, *args, **kwargs)
        finally:
            _native.set_own_threads(threads)


class _Configure(Override):
    """`generate` asks for its logits processors last, when its settings are final and its cache exists."""

    def __call__(self, *args: Any, **kwargs: Any) -> LogitsProcessorList:
        model, request = self.module(), _REQUEST.get()
        processors: LogitsProcessorList = type(model)._get_logits_processor(model, *args, **kwargs)
        if args or not request or request.model is not model:
            return processors
        config: GenerationConfig = kwargs["generation_config"]
        if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            return processors

        inputs, shows_only_tokens = kwargs["model_kwargs"], not (config.return_dict_in_generate or has_hooks(model))
        if not request.caller_has_cache and type(cache_of(inputs)) is DynamicCache and _is_text(inputs):
            request.cache = cache_of(inputs)
        if shows_only_tokens and request.cache is not None:
            request.cache.__class__, request.may_chunk = CompactCache, inputs.get("logits_to_keep") == 1
        if shows_only_tokens and request.may_screen:
            head, prompt = model.get_output_embeddings(), kwargs["encoder_input_ids"]
            selection, processors = token_choice.narrow(processors, bool(config.do_sample), head, prompt)
            SELECTION.set(selection)
        return LogitsProcessorList([*processors, ThreadChooser(torch.get_num_threads())])


class _DecoderForward(Lasting):
    """The forward of the model without its head."""

    @untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decoder, request = self.module() or self.spare, _REQUEST.get()
        if args or not request or request.cache is None or cache_of(kwargs) is not request.cache:
            return type(decoder).forward(decoder, *args, **kwargs)
        positions, padding = kwargs.get("position_ids"), kwargs.get("attention_mask")
        is_plain = _is_text(kwargs) and positions is not None and (padding is None or getattr(padding, "ndim", 0) == 2)
        if not is_plain:
            return type(decoder).forward(decoder, **kwargs)
        if request.has_started:
            return _forward(decoder, request.stack, kwargs)
        request.has_started, request.stack = True, DecoderStack.build(decoder, request.cache)
        for chunk in _chunks(decoder, kwargs) if request.may_chunk else [kwargs]:
            output = _forward(decoder, request.stack, chunk)
        return output


def _forward(decoder: Any, stack: DecoderStack | None, arguments: dict[str, Any]) -> Any:
    inputs, padding = arguments[_input_name(arguments)], arguments.get("attention_mask")
    if not stack or not stack.takes(inputs, padding):
        return type(decoder).forward(decoder, **arguments)
    # This class has the fields of every supported decoder's output. The cache is the second.
    return MoeModelOutputWithPast(stack(inputs, arguments["position_ids"], padding), stack.cache)


def _input_name(arguments: dict[str, Any]) -> str:
    return "input_ids" if arguments.get("input_ids") is not None else "inputs_embeds"


def _is_text(arguments: dict[str, Any]) -> bool:
    """Whether a call has no images or sound, and asks for nothing but logits."""
    others = [value for name, value in arguments.items() if name not in _TEXT_ARGUMENTS]
    return not any(isinstance(value, Tensor) or value for value in others)


def _chunks(decoder: Any, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments for each part of a prompt."""
    name = _input_name(arguments)
    prompt: Tensor = arguments[name]
    length, padding = prompt.shape[1], arguments.get("attention_mask")
    step = max(_MIN_CHUNK_LENGTH, CHUNK_TOKENS // len(prompt))
    if decoder.rotary_emb.rope_type in _LENGTH_DEPENDENT_ROPE or any(map(has_hooks, [decoder, *decoder.layers])):
        step = length
    for start in range(0, length, step):
        stop = min(length, start + step)
        chunk = {name: prompt[:, start:stop], "position_ids": arguments["position_ids"][..., start:stop]}
        if padding is not None:
            chunk["attention_mask"] = padding[:, : padding.shape[1] - length + stop]
        yield arguments | chunk
