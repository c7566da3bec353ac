"""Spends time on accuracy: the one step that builds models and runs them in a loop."""
