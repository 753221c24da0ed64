"""Fast paths that find a loss and its gradient in one pass. They change no result.

`node` attaches a Gaussian loss to autograd, `scalars` and `vectors` hold its sums, and `table`
avoids repeating them for each of many scalar labels. `cells` is the histogram loss.
"""
