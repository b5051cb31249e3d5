"""Goldens: what they hold, where they are stored, and the verdict on a result that differs."""
