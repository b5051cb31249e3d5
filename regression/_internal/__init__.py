"""Helpers that both packages share. Nothing here is public."""
