"""One module for each framework. Its `check(text, plan)` raises if the framework refuses."""
