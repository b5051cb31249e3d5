"""Makes the previews of values that goldens store, and measures how far apart two values are."""
