"""Chooses precisions: one allocator, for the default, a goal and a size."""
