"""The network: two towers, their heads, and thin adapters for the tokenizer and the VAE."""
