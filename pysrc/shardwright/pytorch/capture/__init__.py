"""Runs a model once on the meta device, and turns what it did into a layer graph."""
