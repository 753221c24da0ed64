"""The two recommended estimators: a first stage that gives scores, and the score model."""
