"""Qwen3-Reranker is stored as a causal language model, which answers yes or no to the prompt that it was trained on."""

import json

# These are an input format, so they stay word for word.
TASK = "Given a web search query, retrieve relevant passages that answer the query"
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
REQUEST = "<Instruct>: {}\n<Query>: {}\n<Document>: {}"
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

_OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}


def is_original(model_type: str, architecture: str, kind: str) -> bool:
    """Copies that were converted to a sequence classifier need none of this."""
    return kind == "reranker" and model_type == "qwen3" and architecture.endswith("ForCausalLM")


def vllm_flags() -> dict[str, str]:
    """Without the template, vLLM joins the query and the document, and the scores are unreliable.

    The template is given as text, so that the command needs no file. vLLM passes the query and then the document.
    """
    prompt = json.dumps(PREFIX + REQUEST + SUFFIX)
    arguments = f"instruction | default({json.dumps(TASK)}), messages[-2].content, messages[-1].content"
    template = "{{ " + f"{prompt}.format({arguments})" + " }}"
    return {"--hf-overrides": json.dumps(_OVERRIDES, separators=(",", ":")), "--chat-template": template}
