"""Edits that turn a float graph into an equivalent one, in place."""
