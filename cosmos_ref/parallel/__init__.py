"""How ranks are arranged."""
