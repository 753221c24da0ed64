"""Label priors and shifted likelihoods as distributions of NumPyro and of Pyro.

`numpyro` and `pyro` hold the classes. All that they compute is in the other modules, which take the
library as a `Backend`.
"""
