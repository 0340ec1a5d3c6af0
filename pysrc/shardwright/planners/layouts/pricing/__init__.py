"""Fills the core's tables for columns of layouts, and has it time them."""
