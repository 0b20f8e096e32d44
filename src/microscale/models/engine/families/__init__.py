"""One file for each family of models. registry.py finds them, so none is listed here."""
