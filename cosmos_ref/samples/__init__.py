"""Turns sample files and flags into validated samples, and samples into prompts. A sample is one request."""
