"""The Gaussian-process posterior of a bag's true embedding, given its samples."""
