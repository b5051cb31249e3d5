"""Running on several ranks: device meshes, FSDP sharding, and context and CFG parallelism."""
