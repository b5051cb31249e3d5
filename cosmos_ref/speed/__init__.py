"""Speed for native arithmetic, applied to modules that are already built. The model's own code knows nothing of it."""
