"""Recognizes what exporters decompose, and writes it as one operator or in a form that integers hold."""
