"""Many groups: the embedding as one Gaussian process across groups, inputs and z."""
