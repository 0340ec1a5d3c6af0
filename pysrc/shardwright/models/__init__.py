"""What is trained: transformers by their dimensions, and any model as a graph of layers."""
