"""With `batch_size`, a data set or arrays act as the loader that a user would make of them."""

import mxnet as mx
import numpy as np
import pandas as pd
import pytest
from mxnet import gluon

from support import Crash, CrashAt, arrays, assert_same_weights, build, gpus, loader, ours

X, Y = arrays(30)
FORMS = {
    "arrays": lambda: (X, Y),
    "a Dataset": lambda: gluon.data.ArrayDataset(X, Y),
    "NDArrays": lambda: (mx.nd.array(X), mx.nd.array(Y)),
    "float64 and integers": lambda: (X.astype("float64"), Y.astype("int64")),
    "pandas": lambda: (pd.DataFrame(X, index=range(9, 39)), pd.Series(Y, index=range(9, 39))),
    "a list of labels": lambda: (X, Y.tolist()),
}


@pytest.mark.parametrize("contexts", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_it_trains_as_on_a_shuffling_loader(form, contexts):
    expected = build(contexts=contexts)
    history = expected.fit(loader(X, Y, shuffle=True), loader(X, Y), 3)
    actual, data = build(contexts=contexts), FORMS[form]()
    assert actual.fit(data, data, 3, batch_size=8) == history
    assert_same_weights(expected, actual)
    assert actual.evaluate(data, batch_size=8) == expected.evaluate(loader(X, Y))
    predicted = actual.predict(data, batch_size=8).asnumpy()
    np.testing.assert_array_equal(predicted, expected.predict(loader(X, Y)).asnumpy())


def test_one_array_and_a_loader_beside_arrays():
    est = build()
    assert len(est.fit(loader(), (X, Y), 2, batch_size=16)["validation loss"]) == 2
    assert est.predict(X, batch_size=7).shape == (30, 3)
    assert "Gathering batches: yes" in est.explain((X, Y), batch_size=7)


def test_a_resume_is_exact(tmp_path):
    def run(folder, *extra):
        est = build()
        saver = ours.CheckpointHandler(folder, batch_period=1, resume_from_checkpoint=True)
        est.fit((X, Y), (X, Y), 3, [saver, *extra], batch_size=8)
        return est

    with pytest.raises(Crash):
        run(tmp_path, CrashAt(6))
    assert_same_weights(run(tmp_path / "unbroken"), run(tmp_path))


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ((X, Y), {}, "pass batch_size="),
        (gluon.data.ArrayDataset(X, Y), {}, "pass batch_size="),
        (None, {"batch_size": 8}, "train_data is a NoneType"),
        ((X, Y), {"batch_size": 0}, "batch_size is 0"),
        ((X, Y[:-1]), {"batch_size": 8}, r"lengths \[30, 29\]"),
        ((), {"batch_size": 8}, "lengths"),
        (list(X), {"batch_size": 8}, "tuple of arrays"),
        ((X, ["cat"] * 30), {"batch_size": 8}, "array of numbers"),
        ((X, Y), {"batch_size": 8, "batch_axis": 1}, "axis 0"),
        (loader(), {"batch_size": 8}, "its own batches"),
    ],
)
def test_what_is_refused(data, options, words):
    with pytest.raises(ValueError, match=words):
        build().fit(data, epochs=1, **options)


@pytest.mark.mock
def test_on_gpus():
    est = build(contexts=gpus(2))
    assert est.fit((X, Y), (X, Y), 1, batch_size=8)["validation loss"].batches == [4]
    assert est.predict(X, batch_size=8).context == mx.cpu()
