"""Conversion between text and tokens.

tokenizer.py      the checkpoint's tokenizer, and the bytes of each token
marian.py         Marian's tokenizer, which has no `tokenizers` implementation
offsets.py        `TokenizedText`: token IDs with their character ranges
chat_template.py  messages to a `TokenizedText`
markers.py        keeps client text in a chat from being tokenized as special tokens
words.py          the word boundaries of a `TokenizedText`
detokenizer.py    generated tokens to text, incrementally
stop_strings.py   stop strings in that text
"""
