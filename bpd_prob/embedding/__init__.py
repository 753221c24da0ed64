"""From `Bags` to one row of features a bag."""
