import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn

DATA = Path(__file__).parent / "data"


def stored_fits():
    """What each release wrote: the pickle, its methods' arguments, and their outputs by name."""
    version, fits = pickle.loads((DATA / "estimators_0.1.0.pkl").read_bytes())
    for index, (stored, method, inputs, outputs) in enumerate(fits):
        yield pytest.param(version, stored, (inputs,), {method: outputs}, id=f"0.1.0 {index}")
    version, fits = pickle.loads((DATA / "estimators_0.2.0.pkl").read_bytes())
    for name, fit in fits.items():
        yield pytest.param(version, *fit, id=f"0.2.0 {name}")


def with_frames(inputs):
    """Frames are stored as dicts of lists, which any version of pandas reads."""
    if isinstance(inputs, list):
        return [with_frames(item) for item in inputs]
    return pd.DataFrame(inputs) if isinstance(inputs, dict) else inputs


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize(("version", "stored", "arguments", "outputs"), list(stored_fits()))
def test_released_pickles_predict_as_they_did(version, stored, arguments, outputs):
    if b"sklearn.tree" in stored and sklearn.__version__ != version:
        pytest.skip("scikit-learn opens a forest only in the version that wrote it")
    fit = pickle.loads(stored)
    for opened in (fit, pickle.loads(pickle.dumps(fit))):
        assert repr(opened)
        for method, expected in outputs.items():
            found = getattr(opened, method)(*map(with_frames, arguments))
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(found, expected, atol=1e-6)
            else:
                np.testing.assert_array_equal(found, expected)
