"""Reading models from disk or from the Hugging Face Hub."""
