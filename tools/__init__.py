"""Tools for working on this project. Each runs as `python -m tools.NAME`."""
