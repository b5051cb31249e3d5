"""Finding, checking, loading and writing checkpoints."""
