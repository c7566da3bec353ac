"""Runs a Model on a real runtime."""
