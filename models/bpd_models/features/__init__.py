"""Features of single samples, whose means over a bag are the bag's embedding."""
