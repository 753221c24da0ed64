"""Generative programs, each written once for Pyro and NumPyro. One model a module."""
