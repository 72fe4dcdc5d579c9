"""GGUF files, presented in the Hugging Face vocabulary so that no other package need know."""
