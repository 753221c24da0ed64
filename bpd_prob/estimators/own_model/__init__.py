"""`ModelRegressor`, which makes an estimator of a NumPyro or Pyro function."""
