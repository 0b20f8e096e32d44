"""Hugging Face folders: a configuration, safetensors files and a tokenizer."""
