"""The code that decides a pass is itself gated: each judge must fail what it is there to fail."""
