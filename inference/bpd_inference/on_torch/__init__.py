"""The machinery of MAP, Laplace and SVI. Importing any module here loads torch and Pyro."""
