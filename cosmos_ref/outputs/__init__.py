"""Output folders, in upstream's layout: writing them, and checking what they hold."""
