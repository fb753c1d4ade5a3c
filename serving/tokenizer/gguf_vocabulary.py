"""Builds a tokenizer from the vocabulary and the chat template in a GGUF file's metadata.

transformers has such a converter, but it takes GPT-2's rules for a pre-tokenizer that it does not
know, as SmolLM2's, and splits control tokens that are not ASCII, as DeepSeek's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import PreTrainedTokenizerFast

from conf.errors import UserError
from serving.tokenizer.token_bytes import SPACE

Metadata = Mapping[str, Any]  # the keys under tokenizer.ggml, without that prefix

_CONTRACTION = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
GPT2 = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"
LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
QWEN2 = rf"{_WORD}|\p{{N}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_SUFFIX = f"(?i:{_CONTRACTION})?"
_SUFFIXED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
GPT_4O = rf"{_SUFFIXED_WORD}|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_MARKED_WORD = rf"(?i:{_CONTRACTION})|{_LEAD}[\p{{L}}\p{{M}}]+"
QWEN35 = rf"{_MARKED_WORD}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
DIGIT = r"\p{N}"
DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
    DIGIT,
)


@dataclass(frozen=True)
class BpeRules:
    """What a byte-level BPE does besides its merges. A file gives only the name of these rules."""

    splits: tuple[str, ...]  # patterns that cut the text into words, one after the other
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges
    nfc: bool = False
    add_bos: bool = False  # unless the file says


BPE_RULES = {
    "gpt-2": BpeRules((GPT2,)),
    "gpt-4o": BpeRules((GPT_4O,), whole_words=True),
    "qwen35": BpeRules((QWEN35,), nfc=True),
    "deepseek-coder": BpeRules(DEEPSEEK_CODER),
    **dict.fromkeys(["smollm", "starcoder", "refact"], BpeRules((DIGIT, GPT2))),
    **dict.fromkeys(["smaug-bpe", "dbrx"], BpeRules((LLAMA3,))),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], BpeRules((QWEN2,), nfc=True)),
    **dict.fromkeys(["tekken", "pixtral"], BpeRules((TEKKEN,), whole_words=True, add_bos=True)),
    **dict.fromkeys(
        ["llama-bpe", "llama3", "llama-v3", "falcon3"],
        BpeRules((LLAMA3,), whole_words=True, add_bos=True),
    ),
}
SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)


def build_tokenizer(metadata: Mapping[str, Any], path: Path) -> PreTrainedTokenizerFast:
    """Build the tokenizer that the metadata describe. `path` is for messages."""
    vocabulary = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    try:
        return _build(vocabulary, _chat_template(metadata))
    except Exception as error:  # `tokenizers` raises plain Exceptions
        reason = f"it lacks tokenizer.ggml.{error.args[0]}" if type(error) is KeyError else error
        raise UserError(
            f"cannot build the tokenizer in {path}: {' '.join(str(reason).split())};"
            " name the original model with tokenizer=NAME"
        ) from None


def _build(vocabulary: Metadata, template: str | dict[str, str] | None) -> PreTrainedTokenizerFast:
    tokens = vocabulary["tokens"]
    if vocabulary["model"] in ("llama", "gemma4"):
        vocabulary = {"bos_token_id": 1, "eos_token_id": 2, "unknown_token_id": 0, **vocabulary}
        tokenizer = _sentencepiece(vocabulary)
        add_bos = True
    elif vocabulary["model"] == "gpt2":
        if vocabulary["pre"] not in BPE_RULES:
            raise ValueError(f"the pre-tokenizer {vocabulary['pre']!r} is not supported")
        rules = BPE_RULES[vocabulary["pre"]]
        tokenizer = _byte_level_bpe(vocabulary, rules)
        add_bos = rules.add_bos
    else:
        raise ValueError(f"a vocabulary of the kind {vocabulary['model']!r} is not supported")

    tokenizer.add_tokens(
        [
            AddedToken(text, special=kind in SPECIAL_TYPES, normalized=False)
            for text, kind in zip(tokens, vocabulary["token_type"], strict=True)
            if kind in SPECIAL_TYPES or kind == TokenType.USER_DEFINED
        ]
    )
    ids = {"unk": "unknown", "bos": "bos", "eos": "eos", "pad": "padding"}
    named = {
        f"{name}_token": tokens[vocabulary[f"{key}_token_id"]]
        for name, key in ids.items()
        if vocabulary.get(f"{key}_token_id") in range(len(tokens))
    }
    before = ["bos"] if vocabulary.get("add_bos_token", add_bos) else []
    after = ["eos"] if vocabulary.get("add_eos_token") else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[
            {
                "id": name,
                "ids": [vocabulary[f"{name}_token_id"]],
                "tokens": [named[f"{name}_token"]],
            }
            for name in before + after
        ],
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **named)


def _byte_level_bpe(vocabulary: Metadata, rules: BpeRules) -> Tokenizer:
    ids = {text: token for token, text in enumerate(vocabulary["tokens"])}
    merges = [tuple(merge.split(" ")) for merge in vocabulary["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=rules.whole_words))
    if vocabulary.get("normalizer.nfc", rules.nfc):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.splits]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Metadata) -> Tokenizer:
    tokens = vocabulary["tokens"]
    ids = {text: token for token, text in enumerate(tokens)}
    unknown = tokens[vocabulary["unknown_token_id"]]
    if vocabulary["model"] == "gemma4":  # the same, but with a list of merges
        merges = [
            (left, right) for left, right in (each.split(" ") for each in vocabulary["merges"])
        ]
    else:
        merges = _merges_by_score(vocabulary, ids)
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = Tokenizer(model)
    normalising: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", True):
        normalising.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalising)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _merges_by_score(vocabulary: Metadata, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """List the merges of SentencePiece, which joins the neighbours that make the best token."""
    ranked = []
    entries = zip(vocabulary["tokens"], vocabulary["scores"], vocabulary["token_type"], strict=True)
    for text, score, kind in entries:
        if kind != TokenType.NORMAL:
            continue
        for cut in range(1, len(text)):
            left, right = text[:cut], text[cut:]
            if left in ids and right in ids:
                # Runs of spaces share a score, and then the leftmost pair wins: the longest.
                ranked.append((-score, -len(left), ids[text], left, right))
    return [(left, right) for *_, left, right in sorted(ranked)]


def _chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """Return the template, or the templates by name if there are several, as for tool use."""
    default = metadata.get("tokenizer.chat_template")
    names = metadata.get("tokenizer.chat_templates", [])
    templates = {name: metadata[f"tokenizer.chat_template.{name}"] for name in names}
    if default and templates:
        return templates | {"default": default}
    return templates or default
