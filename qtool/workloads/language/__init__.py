"""Language models: their bundles, tokenizers and ports, and the ways to run them on text."""
