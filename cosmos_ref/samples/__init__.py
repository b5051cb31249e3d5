"""Files and flags to validated samples, and samples to prompts."""
