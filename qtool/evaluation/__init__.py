"""Measures a quantized model against its float original."""
