"""The estimators, one a module."""
