"""Recipes, packed modules and generation for transformers models."""
