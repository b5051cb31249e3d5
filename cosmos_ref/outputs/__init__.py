"""Output folders, in upstream's layout: writing them, and checking and replaying what they hold."""
