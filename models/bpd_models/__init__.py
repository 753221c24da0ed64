"""What is believed: label priors, likelihoods, embeddings, programs and predictives."""
