"""How each publisher's byte-level BPE cuts text into words, by the name that a GGUF file gives it.

A file has only the name, in `tokenizer.ggml.pre`, which llama.cpp's converter chose. The patterns are the
publishers'. Where llama.cpp approximates one or drops a normaliser, the publisher's form stands here, so that
a model gets the same tokens from its GGUF file as from its checkpoint.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """What happens to a text before its bytes are merged."""

    patterns: tuple[str, ...]
    """Each pattern cuts the pieces that the one before it left. No text is dropped."""
    composes: bool = False
    """Whether the text is first normalised to NFC."""
    whole_words: bool = False
    """Whether a word of the vocabulary is one token even if no merges lead to it, as in tiktoken."""


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, letters: str = r"\p{L}") -> str:
    """The pattern of OpenAI's cl100k_base, which others vary in what makes a number and a word."""
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(after_signs: str, only: str = "") -> str:
    """The pattern of OpenAI's o200k_base, in which a capital starts a word. `only` narrows the letters."""
    upper, lower = (
        rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]",
        rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]",
    )
    words = f"{_LEAD}{upper}*{lower}+{_CONTRACTION}?|{_LEAD}{upper}+{lower}*{_CONTRACTION}?"
    return rf"{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[{after_signs}]*|{_SPACES}"


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_O200K = _by_case(r"\r\n/")

# DeepSeek-V2's letters: most of those that have a case.
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f"
    "\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b"
    "\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b"
    "\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb"
    "\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4"
    "\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
_DEEPSEEK_V2 = Split(
    (
        r"[\r\n]",
        rf"\s?[{_DEEPSEEK_LETTERS}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+$",
        "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
        r"\p{N}",
    )
)
_DEEPSEEK_V3 = Split(
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    )
)
_GLM = Split((_by_letters(r"\p{N}{1,3}"),), whole_words=True)
_KIMI = Split((r"\p{Han}+|" + _by_case(r"\r\n", only=r"&&[^\p{Han}]"),), whole_words=True)

SPLITS = {
    "deepseek-llm": _DEEPSEEK_V2,
    "deepseek-v3": _DEEPSEEK_V3,
    "glm4": _GLM,
    "glm5": _GLM,
    "gpt-2": Split((_GPT2,)),
    "gpt-4o": Split((_O200K,), whole_words=True),  # gpt-oss.
    "joyai-llm": _DEEPSEEK_V3,  # DeepSeek-V4.
    "kimi-k2": _KIMI,
    "minimax-m2": Split((_O200K,), composes=True),
    "olmo": Split((_GPT2,), composes=True),
    "qwen2": Split((_by_letters(r"\p{N}"),), composes=True),  # Also Qwen3 and Qwen3-Next.
    "qwen35": Split((_by_letters(r"\p{N}", r"\p{L}\p{M}"),), composes=True),  # Also Qwen4.
    # Granite 3. llama.cpp first cuts out every digit, as Refact does, but Granite MoE's tokenizer does not.
    "refact": Split((_GPT2,)),
}
