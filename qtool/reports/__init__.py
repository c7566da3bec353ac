"""Turns the report of `compare` into documents. Tensor names are users' text, and stay text in each."""
