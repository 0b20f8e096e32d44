"""Text in and text out: prompts, incremental decoding, stop strings, reasoning and tool calls."""
