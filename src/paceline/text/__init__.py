"""Chat templates, tokenization, and the streaming of decoded text."""
