"""The accuracy techniques."""
