"""Between text and tokens: the tokenizer, the detokenizer and grammars."""
