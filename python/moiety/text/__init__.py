"""Text: the tokenizer, incremental detokenization, grammars, and the parsers of tool calls and reasoning."""
