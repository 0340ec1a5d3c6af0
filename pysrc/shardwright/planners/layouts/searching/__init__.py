"""Finds the best candidates of a job, before any is made a plan."""
