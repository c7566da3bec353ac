"""Decides a type and parameters for every tensor, as plain data."""
