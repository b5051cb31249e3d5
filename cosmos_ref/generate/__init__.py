"""Sampling: the diffusion loop and the reasoner's decoding."""
