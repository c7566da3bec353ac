"""Searches for the operators that need more than 8 bits."""
