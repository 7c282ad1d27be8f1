"""MXNet on numpy 2 and Python 3.14 does what it does on older ones, where these tests run too."""

import multiprocessing
import sys
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from estimator._mxnet import repairs

from support import output_of

ONE, TWO, THREE = np.arange(1, 4)


@pytest.mark.skipif(not repairs.IS_NUMPY_2, reason="numpy 1.24 to 1.26 get np.bool back")
def test_the_import_leaves_numpy_and_multiprocessing_as_they_were():
    code = """
        import multiprocessing, types, numpy as np
        def state():
            names = {k: id(v) for k, v in vars(np).items() if not isinstance(v, types.ModuleType)}
            names.pop("__warningregistry__", None)
            return names, np.get_printoptions(), multiprocessing.get_start_method(allow_none=True)
        before = state()
        import estimator
        print(state() == before, (np.int64(3),))
    """
    assert output_of(code=code) == "True (np.int64(3),)\n"


def test_operators_read_numpy_scalars_in_tuples_and_lists():
    values = np.arange(6, dtype="float32").reshape(2, 3)
    array = mx.nd.array(values)
    assert mx.nd.ones((TWO, np.uint8(3))).shape == (2, 3)
    assert mx.nd.transpose(array, axes=[ONE, 0]).asnumpy().tolist() == values.T.tolist()
    assert array[:ONE, ONE::TWO].asnumpy().tolist() == [[1]]
    means = (np.float32(0.5), np.float64(-1e-5), np.float32(2))
    image = mx.nd.image.normalize(mx.nd.zeros((3, 1, 1)), mean=means, std=(1, 1, 1))
    assert image.asnumpy().ravel().tolist() == pytest.approx([-0.5, 1e-5, -2])


def test_a_symbol_holds_plain_numbers():
    layer = gluon.nn.Conv2D(TWO, (THREE, ONE), in_channels=ONE)
    graph = layer(mx.sym.var("data", shape=(ONE, ONE, THREE, TWO)))
    assert graph.attr("kernel") == "(3, 1)"
    assert graph.infer_shape()[1] == [(1, 2, 1, 2)]
    assert "np." not in graph.tojson()


def test_a_users_own_text_is_passed_on_unchanged():
    assert mx.sym.var("x", __note__="np.int64(3)").attr("__note__") == "np.int64(3)"


def test_an_iterator_reads_numpy_scalars(tmp_path):
    (tmp_path / "x.csv").write_text("1,2\n3,4\n")
    rows = mx.io.CSVIter(data_csv=str(tmp_path / "x.csv"), data_shape=(TWO,), batch_size=2)
    assert rows.next().data[0].asnumpy().tolist() == [[1, 2], [3, 4]]


@pytest.mark.filterwarnings("ignore:.*is deprecated:DeprecationWarning")
def test_mx_np_keeps_the_names_that_numpy_removed(np_mode):
    array = mx.np.array([3, 1, 2])
    assert (mx.np.NINF, str(mx.np.NZERO)) == (-np.inf, "-0.0")
    assert mx.np.in1d(array, mx.np.array([1])).tolist() == [False, True, False]
    assert mx.np.msort(array).tolist() == [1, 2, 3]
    assert float(mx.np.trapz(array)) == 3.5
    assert mx.np.alltrue(array > 0) and not mx.np.alltrue(array > 1)
    assert mx.np.allclose(array, array)
    assert mx.np.pad(array[None], ((0, 0), (1, 0))).tolist() == [[0, 3, 1, 2]]
    array[array > 2] = 0
    assert array.tolist() == [0, 1, 2]


def test_mxnets_own_handlers_start_from_infinity():
    handler = gluon.contrib.estimator.EarlyStoppingHandler(mx.metric.Accuracy(), mode="max")
    handler.train_begin(None)
    assert handler.best == -np.inf


def test_a_record_is_packed_with_several_labels():
    header, body = mx.recordio.unpack(mx.recordio.pack((0, [1, 2.5], 7, 0), b"body"))
    assert (header.label.tolist(), header.id, body) == ([1, 2.5], 7, b"body")


@pytest.mark.skipif(not repairs.IS_NUMPY_2, reason="numpy 1 needs no repair")
def test_an_image_is_packed(monkeypatch):
    opencv = SimpleNamespace(
        __name__="cv2", IMWRITE_JPEG_QUALITY=1, imencode=lambda _, image, __: (True, image)
    )
    monkeypatch.setattr(mx.recordio, "cv2", opencv)
    monkeypatch.setattr(mx.recordio, "np", np)
    repairs._pack_records()
    record = mx.recordio.pack_img((0, 1, 7, 0), np.array([65, 66], "uint8"))
    assert mx.recordio.unpack(record)[1] == b"AB"


@pytest.mark.parametrize("loader", ["DataLoader", "dataloader.DataLoaderV1"])
def test_workers_serve_a_script_with_a_lambda_and_no_main_guard(tmp_path, loader):
    (tmp_path / "script.py").write_text(
        "import multiprocessing, estimator\n"
        "from mxnet.gluon import data\n"
        "multiprocessing.RLock()  # as tqdm does; it fixes the default start method\n"
        "doubled = data.SimpleDataset([1, 2, 3]).transform(lambda x: 2 * x)\n"
        f"for batch in data.{loader}(doubled, 3, num_workers=1):\n"
        "    print(batch.asnumpy().tolist(), multiprocessing.get_start_method())\n"
    )
    default = "forkserver" if sys.version_info >= (3, 14) else "fork"
    assert output_of(tmp_path / "script.py") == f"[2, 4, 6] {default}\n"


def test_a_choice_of_spawn_is_kept(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")
    assert repairs._workers_context().get_start_method() == "spawn"
