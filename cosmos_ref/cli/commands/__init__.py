"""The subcommands of `cosmos-ref`, one module each. They import torch only once their input is known to be good."""
