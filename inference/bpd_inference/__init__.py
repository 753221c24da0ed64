"""How a posterior is computed, for any program."""
