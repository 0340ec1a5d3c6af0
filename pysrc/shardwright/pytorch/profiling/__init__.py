"""Times layers, a transformer block's ops and collectives on the machine at hand."""
