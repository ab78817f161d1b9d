"""Kernels and embeddings."""

import bayeskme as bk
from benchmarks.wide import plain
from benchmarks.wide.case import case


@case()
def embed(data):
    x, z = data.rows(), data.rows(200)
    held_x, held_z = data.held(x, z)
    return (
        lambda: bk.embed(held_x)(held_z),
        lambda: plain.gram(z, x, plain.lengthscale(x)).mean(axis=1),
    )
