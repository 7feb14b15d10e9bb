"""Continuing a failed workflow from its failure."""
