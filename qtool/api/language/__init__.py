"""Quantizes language models: on text, a layer at a time, and from bundle to bundle."""
