"""Tools for those who work on qtool. They are not installed."""
