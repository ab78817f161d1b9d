"""Sketches. Their tests take no `groups`, and refuse fewer than 200 rows."""

import bayeskme as bk
from benchmarks.audit.case import case, covered, rejected

_POINTS, _REFERENCE, _LEAST_ROWS = 40, 40_000, 200


@case()
def sketch(world, rng):
    first, second = (_LEAST_ROWS + 2 * rows for rows in world.sizes())
    (x, _), (y, _) = (world.as_held(rng, world.table(rng, rows)) for rows in (first, second))
    at = world.table(rng, _POINTS)
    kernel = bk.kernels.default_kernel(x, y)
    a, b = (bk.sketch(table, at, kernel=kernel) for table in (x, y))
    truth = bk.embed(world.table(rng, _REFERENCE), kernel=kernel)(at)
    yield covered("sketch.interval", a.interval(at), truth, a)
    yield covered("sketch.band", a.band(at), truth, a, jointly=True)
    yield rejected("sketch.two_sample_test", a.two_sample_test(b))


@case()
def dependence_sketch(world, rng):
    rows = _LEAST_ROWS + 2 * world.rows
    x = world.inputs(rng, rows)
    table, y, _ = world.as_held(rng, x, world.outcome(rng, world.inputs(rng, rows)))
    table = table.assign(y=y)
    kernel = tuple(bk.kernels.default_kernel(table[names]) for names in (list(x), ["y"]))
    at = bk.sample_rows(table, 2 * _POINTS)
    summary = bk.dependence_sketch(table, at, x=list(x), y="y", kernel=kernel)
    yield rejected("dependence_sketch.independence_test", summary.independence_test())
