"""The subcommands of `regress`, one module each. Importing one must not import torch."""
