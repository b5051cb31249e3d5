"""Numbers taken from values: previews for goldens, and how far apart two values are."""
