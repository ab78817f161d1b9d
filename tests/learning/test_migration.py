import pickle
from pathlib import Path

import numpy as np
import pytest
import sklearn

# Written by version 0.1.0: (pickle, method, input, output) for every kind of estimator.
STORED = Path(__file__).parent / "data" / "estimators_0.1.0.pkl"
SKLEARN_VERSION, ESTIMATORS = pickle.loads(STORED.read_bytes())


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("index", range(len(ESTIMATORS)))
def test_estimators_pickled_by_the_first_release_predict_as_they_did(index):
    stored, method, inputs, outputs = ESTIMATORS[index]
    if b"sklearn.tree" in stored and sklearn.__version__ != SKLEARN_VERSION:
        pytest.skip("scikit-learn opens a forest only in the version that wrote it")
    estimator = pickle.loads(stored)
    for opened in (estimator, pickle.loads(pickle.dumps(estimator))):
        np.testing.assert_allclose(getattr(opened, method)(inputs), outputs, atol=1e-6)
