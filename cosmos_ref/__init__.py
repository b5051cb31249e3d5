"""A small reference implementation of NVIDIA Cosmos3 inference."""
