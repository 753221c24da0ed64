"""Fast paths that find a loss and its gradient in one pass. They change no result.

`node` attaches the result to autograd, `scalars` and `vectors` hold the sums, and `table` avoids
repeating a sum for every one of many scalar labels.
"""
