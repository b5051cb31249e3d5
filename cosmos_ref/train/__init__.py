"""A small trainer for the network, and the recipe of the embedded `pico` checkpoint."""
