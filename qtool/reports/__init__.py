"""Typed results, their diagnostics and advice, and documents. Tensor names are users' text, and stay text in each."""
