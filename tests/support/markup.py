"""Models that write each family's reasoning and calls, and an engine that says what it is told."""

from dataclasses import replace

from tokenizers import AddedToken
from transformers import AutoTokenizer

from serving.api.chat.template import ChatTemplate
from serving.sampling.grammar import GrammarCompiler
from serving.tokenizer.tokenizer import Tokenizer

# As in the real tokenizers, Qwen's markers are ordinary added tokens, and the others are special.
ORDINARY = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
SPECIAL = [
    *("<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    *("<|tool_call|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
    *("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
    *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
]


def with_markers(served, folder):
    """Return the model with the tokenizer in `folder`, and a token for each family's markers."""
    hf = AutoTokenizer.from_pretrained(folder)
    hf.add_tokens(ORDINARY)
    hf.add_tokens([AddedToken(name, special=True) for name in SPECIAL], special_tokens=True)
    tokenizer = Tokenizer(hf)
    return replace(
        served,
        tokenizer=tokenizer,
        chat_template=ChatTemplate(tokenizer),
        grammars=GrammarCompiler(tokenizer.serialise(), len(hf), sorted(served.eos)),
        vocab_size=len(hf),
        context=100_000,
    )


def in_markup(served, tool_format="auto", reasoning_parser=None, template=None):
    chat_template = ChatTemplate(served.tokenizer, template, tool_format, reasoning_parser)
    return replace(served, chat_template=chat_template)


def grammar_allows(served, request, text):
    """Return whether a request's grammar allows this text as a whole reply."""
    grammar = served.grammars(request.sampling.grammar, 0)
    tokens = []
    for token in [*served.tokenizer.encode(text, False), min(served.eos)]:
        if not grammar.mask(tokens)[token]:
            return False
        tokens.append(token)
    return True
