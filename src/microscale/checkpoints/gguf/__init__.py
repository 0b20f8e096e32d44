"""Reads and writes GGUF, llama.cpp's file format."""
