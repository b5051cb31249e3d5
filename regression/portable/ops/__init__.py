"""The portable form of each ATen op. Importing a module adds its rules to the table in `rules`."""
