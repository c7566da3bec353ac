"""Weights and a Hessian in, codes and scales out. Nothing here knows a graph."""
