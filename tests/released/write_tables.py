"""Write the table models of 0.2.0 into the current folder, with that release (commit cb33eb2) installed."""

import pickle
from pathlib import Path

import numpy as np
import pandas

import tinygrad_bp as bp
from tinygrad_bp.sklearn import BPRegressor

FRAME = pandas.DataFrame({"grade": pandas.Categorical([1, 2, 3, 4] * 50), "x": np.linspace(0, 1, 200)})
INDICES = np.c_[FRAME["grade"].cat.codes, FRAME["x"]]
GAP = [[np.nan, 0.5]]


def main():
    y = FRAME["grade"].astype(float) % 3 + np.floor(7 * FRAME["x"]) % 2
    blend = BPRegressor(n_networks=1, random_state=0).fit(FRAME, y)
    plain = BPRegressor(2, n_networks=1, random_state=0).fit(INDICES, y)
    assert "ramps" in blend.weights_
    bp.save(blend.model_, "blend.npz")
    Path("estimators.pickle").write_bytes(pickle.dumps((blend, plain), protocol=4))
    np.savez("tables.npz", y=blend.predict(FRAME), ends=blend.predict_interval(FRAME), gap=plain.predict(GAP))


if __name__ == "__main__":
    main()
