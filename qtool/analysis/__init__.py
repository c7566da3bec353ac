"""Looks at models: statistics, float against quantized, target checks, layer replay and reports."""
