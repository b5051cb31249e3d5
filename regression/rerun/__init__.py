"""Running tests again in a fresh process, to see whether their results repeat."""
