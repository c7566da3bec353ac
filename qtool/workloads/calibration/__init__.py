"""Runs the float model on samples, and collects statistics."""
