"""How the embedded `pico` checkpoint is made: `python -m cosmos_ref.train.pico DIR`."""
