"""Half of these tests' time would go on optimising programs that run only a few times."""

import jax
import pytest

_LONG_RUNNING = {"test_default_method", "test_summaries", "test_unseen"}  # they train step models


@pytest.fixture(scope="module", autouse=True)
def quick_compile(request):
    """Skip XLA's optimisations, for a module's shared fits and its child processes too."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.stem not in _LONG_RUNNING:
            patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
            jax.config.update("jax_disable_most_optimizations", True)
        yield
    jax.config.update("jax_disable_most_optimizations", False)
