"""Replaces operators by others that compute the same."""
