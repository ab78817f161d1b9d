"""From an embedding back to points: herding, thinning, quadrature and pre-images."""
