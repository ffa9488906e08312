"""Keeping secrets out of what is printed.

A secret becomes ${NAME:?}. A shell and Compose both stop on that if NAME is not set, so no server gets a made-up key.
"""

import re

from rapidfuzz.fuzz import ratio

_ENDING = r"(?:token|key|key_id|secret|password|passwd|credentials?)"
_VALUE = r"""\\?"[^"]*+"|'[^']*+'|[^\s'";]++"""
_NAMED = re.compile(rf"(?<![\w.-])(?P<name>[\w.-]*{_ENDING})(?P<sign>=)(?P<value>{_VALUE})", re.IGNORECASE)
_FLAG = re.compile(rf"(?<![\w.-])(?P<name>--[\w.-]*{_ENDING})(?P<sign>[ \t]+)(?!-)(?P<value>{_VALUE})", re.IGNORECASE)
_ONLY_A_VARIABLE = re.compile(r"""\\?["']?\$\$?(\w+|\{\w+(:?[-?])?\})\\?["']?""")
_JSON_KEY = r"(?:\w*(?:api_?key|access_key|secret|password|(?:hf|access|auth)_token)\w*|token)"
# Each has what leads up to the secret as its first group.
_UNNAMED = (
    r"(\b)hf_[A-Za-z0-9]{20,}",
    r"(://[^\s/:@]*+:)[^\s/@$]++(?=@)",
    r"""(\bBearer )[^\s'"$\\]++""",
    rf"""(["']{_JSON_KEY}\\?["']: *\\?["'])[^"'$\\]++""",
)


def is_secret(flag: str) -> bool:
    """Also if it is misspelt."""
    name = flag.strip("-").lower()
    return bool(re.search(rf"{_ENDING}$|api.?keys$", name)) or max(ratio(name, "api-key"), ratio(name, "hf-token")) > 80


def is_variable(text: str) -> bool:
    return bool(_ONLY_A_VARIABLE.fullmatch(text))


def placeholder(name: str) -> str:
    variable = re.sub(r"\W", "_", name.strip("-")).upper()
    return f"${{{'VLLM_API_KEY' if variable == 'API_KEY' and name.startswith('-') else variable}:?}}"


def redact(command: str, secrets: list[str]) -> str:
    """`secrets` are values that are hidden wherever they are assigned, whatever the variable's name."""
    for secret in filter(None, secrets):
        assigned = rf"""\b(?P<name>\w+)(?P<sign>=)(?P<value>(["']?){re.escape(secret)}\4)(?![^\s'";])"""
        command = re.sub(assigned, _hide, command)
    return redact_message(_FLAG.sub(_hide, command))


def redact_message(text: str) -> str:
    """In a sentence, the word after a flag is not its value."""
    text = _NAMED.sub(_hide, text)
    for pattern in _UNNAMED:
        text = re.sub(pattern, rf"\1{placeholder('secret')}", text, flags=re.IGNORECASE)
    return text


def _hide(match: re.Match[str]) -> str:
    return match[0] if is_variable(match["value"]) else match["name"] + match["sign"] + placeholder(match["name"])
