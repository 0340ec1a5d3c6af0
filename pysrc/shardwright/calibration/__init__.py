"""Fits constants to a user's own measurements."""
