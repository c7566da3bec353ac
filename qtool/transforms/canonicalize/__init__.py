"""Brings a float graph into the one plain form that later steps expect."""
