"""How Anthropic, OpenAI and Gemini state what a reply has used.

They differ in what each number includes. Here `input` is all that the model read, of which
`cached` is a part, and `output` is all that it wrote, its reasoning too.
"""

from __future__ import annotations

import posixpath
import re
from typing import Any, NamedTuple

# The keys of the objects and lists that an outline must keep for `Statement`.
CONTAINERS = frozenset(
    b"message response usage usageMetadata choices candidates iterations "
    b"prompt_tokens_details input_tokens_details input_token_details".split()
)
MENTIONS_USAGE = re.compile(rb'"usage(?:Metadata)?"(?!: ?null)')
BYTES_PER_TOKEN = 4  # the usual rule of thumb

# Where a POST costs tokens, so that a reply without a usage is one that could not be counted.
_MODEL_PATH_ENDS = (
    *("/v1/messages", "/completions", "/responses", "/responses/compact", "/embeddings"),
    *(":generateContent", ":streamGenerateContent", ":rawPredict", ":streamRawPredict"),
    *("/batches", ":batchGenerateContent"),
)
# Where these formats are known to be spoken. Any other host may speak them too.
MODEL_HOSTS = frozenset(
    [
        "api.anthropic.com",
        "api.openai.com",
        "chatgpt.com",
        "openrouter.ai",
        "generativelanguage.googleapis.com",
        "cloudcode-pa.googleapis.com",
        "aiplatform.googleapis.com",
        "api.deepseek.com",
        "opencode.ai",
        *(
            f"api.{plan}githubcopilot.com"
            for plan in ("", "individual.", "business.", "enterprise.")
        ),
        *(f"{plan}.aliyuncs.com" for plan in ("dashscope", "dashscope-intl")),
        *(f"{plan}.dashscope.aliyuncs.com" for plan in ("coding", "coding-intl")),
    ]
)

_READ = (
    *("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens"),  # Anthropic
    "prompt_tokens",  # OpenAI's chat; its responses have `input_tokens`, with the cached ones
    *("promptTokenCount", "toolUsePromptTokenCount"),
)
_WRITTEN = (
    *("output_tokens", "completion_tokens"),
    *("candidatesTokenCount", "responseTokenCount", "thoughtsTokenCount"),
)
_CACHED = ("cache_read_input_tokens", "cachedContentTokenCount", "cached_tokens")
_TOTAL = ("total_tokens", "totalTokenCount")
_DETAILS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")
_NUMBERS = frozenset((*_READ, *_WRITTEN, *_CACHED, *_TOTAL))
_MOST_TOKENS = 1 << 40
_ENDINGS = ("finish_reason", "finishReason")


class Counts(NamedTuple):
    input: int = 0
    output: int = 0
    cached: int = 0


def is_model_path(path: str) -> bool:
    """As the most lenient server would read it."""
    plain = posixpath.normpath(re.sub(";[^/]*", "", path.replace("\\", "/"))).lower()
    return plain.rstrip().endswith(tuple(map(str.lower, _MODEL_PATH_ENDS)))


class Statement:
    """What one reply has said of itself so far. A later number replaces an earlier one."""

    def __init__(self) -> None:
        self.model: str | None = None
        self.has_usage = False
        self.has_drafts = False  # it is a model's answer, whether or not it states a usage
        self.is_final = False  # the numbers will not grow
        self.promises_more = False  # nor does the end of the body make them final
        self._numbers: dict[str, int] = {}
        self._steps = Counts()

    def read(self, outline: dict[str, Any]) -> None:
        # An event wraps the message or the response, and so does Gemini under a login.
        reply = _object(outline.get("response")) or outline
        if is_start := outline.get("type") == "message_start":
            reply = _object(outline.get("message"))
        if isinstance(model := reply.get("model") or reply.get("modelVersion"), str):
            self.model = model
        drafts = _objects(reply.get("choices") or reply.get("candidates"))
        self.has_drafts |= bool(drafts and self.model)
        usage = _object(reply.get("usage") or reply.get("usageMetadata"))
        if not (numbers := _numbers(usage)):
            return
        self.has_usage = True
        self._numbers |= numbers
        # Anthropic's totals leave out some steps, such as a compaction of the context.
        if steps := [_counts(_numbers(step)) for step in _objects(usage.get("iterations"))]:
            self._steps = Counts(*map(sum, zip(*steps, strict=True)))
        self.promises_more = is_start or reply.get("status") in ("queued", "in_progress")
        self.is_final = not self.promises_more and all(
            any(draft.get(key) for key in _ENDINGS) for draft in drafts
        )

    def counts(self) -> Counts:
        return Counts(*map(max, _counts(self._numbers), self._steps))


def _counts(numbers: dict[str, int]) -> Counts:
    def total(keys: tuple[str, ...]) -> int:
        return sum(numbers.get(key, 0) for key in keys)

    def largest(keys: tuple[str, ...]) -> int:
        return max(numbers.get(key, 0) for key in keys)

    # A server that passes on another's reply may give the numbers in both their formats.
    read = numbers.get("prompt_tokens") or total(_READ)
    written = numbers.get("completion_tokens") or total(_WRITTEN)
    # Some that speak OpenAI's format count the reasoning only in their total.
    return Counts(read, max(written, largest(_TOTAL) - read), largest(_CACHED))


def _numbers(usage: dict[str, Any]) -> dict[str, int]:
    """None at all if one of them is not a count, since the rest would then be too low."""
    stated = {key: usage.get(key) for key in _NUMBERS}
    for details in _DETAILS:
        if cached := _object(usage.get(details)).get("cached_tokens"):
            stated["cached_tokens"] = cached
    numbers = {key: value for key, value in stated.items() if value is not None}
    return (
        {key: int(n) for key, n in numbers.items()} if all(map(_is_count, numbers.values())) else {}
    )


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= _MOST_TOKENS


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> list[dict[str, Any]]:
    return list(map(_object, value)) if isinstance(value, list) else []
