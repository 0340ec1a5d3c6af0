"""What a layout must satisfy to run."""
