"""Turns limits, and layouts as users give them, into columns."""
