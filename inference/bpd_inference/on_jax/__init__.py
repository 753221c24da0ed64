"""The machinery of NUTS. Importing `kernel` or `chains` loads JAX and NumPyro."""
