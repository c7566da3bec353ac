"""Rescales or mixes channels, in ways that the layers around them undo."""
