"""The tokens that a file names, and those that end a reply."""

from gguf import TokenType

from corelm.model.sources.gguf.header import Metadata

TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
SUPPRESSED = "tokenizer.ggml.suppress_tokens"  # a sampling default, despite its name
END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file has room for few ids, so llama.cpp also stops at tokens with these names.
END_NAMES = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<end_of_turn>", "<eos>", "</s>", "<EOT>", "[EOT]", "[EOS]"),
    *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<end_of_utterance>"),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek's, in its distilled models
}


def end_token_ids(metadata: Metadata) -> list[int]:
    """Its TOKENS must have been read whole. A plain token ends nothing: Gemma's </s> is HTML."""
    stated = [metadata.get(f"tokenizer.ggml.{key}_token_id") for key in END_KEYS]
    if isinstance(listed := metadata.get("tokenizer.ggml.eos_token_ids"), list):  # Ollama's
        stated += listed
    tokens, types = metadata.get(TOKENS), metadata.get(TYPES)
    if isinstance(tokens, list) and isinstance(types, list):
        # In Harmony, <|end|> ends only one of a reply's messages.
        names = END_NAMES - {"<|end|>"} if "<|return|>" in tokens else END_NAMES
        for index, (token, kind) in enumerate(zip(tokens, types, strict=False)):
            is_marker = kind == TokenType.USER_DEFINED and token != "</s>"
            if token in names and (kind == TokenType.CONTROL or is_marker):
                stated.append(index)
    return sorted({index for index in stated if type(index) is int})
