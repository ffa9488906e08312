"""The built-in queries and passages, as an embedder or a reranker takes them."""

from pathlib import Path

import yaml
from transformers import PreTrainedTokenizerBase

from octavo.errors import OctavoError
from octavo.texts.tokens import SCORING_LENGTH, Samples, described

RANKING = Path(__file__).with_name("ranking.yaml")

# The prompt that Qwen3-Reranker was trained on. It is the model's input format, so it must stay word for word.
_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
    "<Query>: {query}\n<Document>: {passage}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def topics() -> dict[str, list[str]]:
    """Each query and its passages. Every query has as many as the others."""
    return yaml.safe_load(RANKING.read_text(encoding="utf-8"))


def sentences(tokenizer: PreTrainedTokenizerBase, context: int) -> Samples:
    texts = [text for query, passages in topics().items() for text in (query, *passages)]
    return described(RANKING, tokenizer(texts, truncation=True, max_length=min(context, SCORING_LENGTH))["input_ids"])


def pairs(tokenizer: PreTrainedTokenizerBase, context: int, prompted: bool) -> Samples:
    """Each query with each of its passages: in a yes-or-no prompt, or as a classifier's two segments."""
    both = [(query, passage) for query, passages in topics().items() for passage in passages]
    if prompted:
        prompts = [_PROMPT.format(query=query, passage=passage) for query, passage in both]
        # The verdict is read at the end, so a short context loses the start.
        return described(RANKING, [ids[-context:] for ids in tokenizer(prompts, add_special_tokens=False)["input_ids"]])
    encoded = tokenizer(*map(list, zip(*both, strict=True)), truncation=True, max_length=min(context, SCORING_LENGTH))
    return described(RANKING, encoded["input_ids"], encoded.get("token_type_ids"))


def verdict_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens that start "no" and "yes"."""
    no, yes = (tokenizer.encode(word, add_special_tokens=False)[:1] for word in ("no", "yes"))
    if not no or not yes or no == yes:
        raise OctavoError('This tokenizer cannot tell "yes" from "no", as a reranker must. Use --kind generator.')
    return no + yes
