"""Output folders: decoding their files, and comparing two of them."""
