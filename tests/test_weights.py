import io
import os
import zipfile

import h5py
import mxnet as mx
import numpy as np
import pytest
import safetensors.numpy
import scipy.signal
from mxnet.gluon import nn

from estimator.weights import load, save

from support import arrays, assert_close_weights, assert_same_weights, cpus, mlp, weights

SUFFIXES = [".params", ".npz", ".h5", ".safetensors"]
X = mx.nd.array(arrays()[0])


def ready(net=None, contexts=1, run=True):
    net = mlp(batch_norm=True, hybrid=True) if net is None else net
    net.initialize(mx.init.Xavier(), ctx=cpus(contexts))
    if run:
        net(X)
    return net


def values(net):
    return {name: copies[0] for name, copies in weights(net).items()}


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".NPZ", ".H5", ".Params", ".SafeTensors"])
@pytest.mark.parametrize("match", ["name", "order"])
def test_weights_load_into_a_net_with_deferred_shapes(tmp_path, suffix, match):
    source, target = ready(contexts=3), ready(contexts=2, run=False)
    save(source, tmp_path / f"w{suffix}")
    report = load(target, tmp_path / f"w{suffix}", match=match)
    assert_close_weights(source, target, 0)
    assert (report.loaded, os.listdir(tmp_path)) == (list(weights(source)), [f"w{suffix}"])


def write_h5(path, named):
    with h5py.File(path, "w") as file:
        for name, array in named.items():
            file.create_dataset(name.replace(".", "/"), data=array, compression="gzip")


WRITERS = {
    "named.npz": lambda path, named: np.savez_compressed(path, **named),
    "positional.npz": lambda path, named: np.savez(
        path, *(x.astype("float64") for x in named.values())
    ),
    "groups.h5": write_h5,
    "plain.safetensors": lambda path, named: safetensors.numpy.save_file(named, path),
    "list.params": lambda path, named: mx.nd.save(
        str(path), [mx.nd.array(x) for x in named.values()]
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files_that_the_libraries_themselves_wrote(tmp_path, name):
    source, target = ready(), ready()
    WRITERS[name](tmp_path / name, values(source))
    load(target, tmp_path / name)
    assert_same_weights(source, target)


def test_the_libraries_read_our_files(tmp_path):
    net = ready()
    for suffix in SUFFIXES:
        save(net, tmp_path / f"w{suffix}")
    with h5py.File(tmp_path / "w.h5") as file, np.load(tmp_path / "w.npz") as archive:
        for stored in (file, archive, safetensors.numpy.load_file(tmp_path / "w.safetensors")):
            np.testing.assert_array_equal(stored["2.weight"], values(net)["2.weight"])
    other = mlp(batch_norm=True)
    other.load_parameters(str(tmp_path / "w.params"))
    assert_same_weights(net, other)


@pytest.mark.parametrize("scoped", [False, True])
def test_a_file_from_export_though_the_layers_are_numbered_otherwise(tmp_path, scoped):
    def make():
        net = nn.HybridSequential()
        net.add(*(nn.Dense(6) for _ in range(11)), nn.BatchNorm())
        net.hybridize()
        return ready(None if scoped else net)

    source, target = make(), make()
    source.export(str(tmp_path / "net"))
    load(target, tmp_path / "net-0000.params")
    assert_same_weights(source, target)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_load_changes_nothing_and_lists_every_mismatch(tmp_path, suffix):
    source, target = ready(mlp(outputs=4)), ready(mlp())
    source.add(nn.Dense(1))
    source[2].initialize()
    source(X)
    target.extra = nn.Dense(1, in_units=1)
    target.extra.initialize()
    save(source, tmp_path / f"w{suffix}")
    before = weights(target)
    with pytest.raises(ValueError, match="skip=True") as caught:
        load(target, tmp_path / f"w{suffix}")
    for part in (
        "1.weight has the shape (3, 8)",
        "1.bias has",
        "extra.bias is not in the file",
        "2.weight is not in the net",
    ):
        assert part in str(caught.value)
    assert_same_weights(before, target)
    report = load(target, tmp_path / f"w{suffix}", skip=True)
    assert (report.loaded, list(report.mismatched)) == (
        ["0.weight", "0.bias"],
        ["1.weight", "1.bias"],
    )
    assert (report.missing, report.unexpected) == (
        ["extra.weight", "extra.bias"],
        ["2.weight", "2.bias"],
    )
    np.testing.assert_array_equal(values(target)["0.weight"], values(source)["0.weight"])


def test_tensorflows_kernels_compute_the_same_function(tmp_path):
    rng = np.random.RandomState(0)
    kernel, depthwise, dense, image = (
        rng.randn(2, 3, 4, 4),
        rng.randn(1, 1, 4, 2),
        rng.randn(8, 8),
        rng.randn(2, 3, 4),
    )
    with h5py.File(tmp_path / "keras.h5", "w") as file:
        file.attrs["layer_names"] = ["z", "y", "x"]
        for layer, array in zip("zyx", (kernel, depthwise, dense)):
            file[f"{layer}/{layer}/kernel:0"] = array
            file[layer].attrs["weight_names"] = [f"{layer}/kernel:0"]
    net = nn.Sequential()
    net.add(
        nn.Conv2D(4, (2, 3), use_bias=False),
        nn.Conv2D(8, 1, groups=4, use_bias=False),
        nn.Dense(8, use_bias=False),
    )
    net.initialize()
    load(net, tmp_path / "keras.h5", match="order", layout="tensorflow")
    hidden = np.array(
        [scipy.signal.correlate(image, kernel[..., out], "valid").item() for out in range(4)]
    )
    expected = (hidden[:, None] * depthwise[0, 0]).ravel() @ dense
    actual = net(mx.nd.array(image.transpose(2, 0, 1)[None])).asnumpy()[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("deferred", [False, True])
def test_a_header_that_claims_too_much_is_refused_before_allocation(tmp_path, deferred):
    shape, header = (3, 2**40), io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("weight.npy", header.getvalue())
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file.create_dataset("weight", shape, "float32", chunks=(1, 1024))
    for name in ("w.npz", "w.h5"):
        with pytest.raises(ValueError, match="weight claims the shape"):
            load(ready(nn.Dense(3, use_bias=False), run=not deferred), tmp_path / name)


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.savez(tmp_path / "w.npz", params=np.array([{}, None]))
    with pytest.raises(ValueError, match="pickled"):
        load(ready(), tmp_path / "w.npz")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_short_file_is_named_and_a_failed_save_keeps_the_old_one(tmp_path, suffix, monkeypatch):
    path = tmp_path / f"w{suffix}"
    save(ready(), path)
    whole = path.read_bytes()
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=f"Could not save .*w{suffix}"),
    ):
        patch.setattr(os, "fsync", lambda _: os.close(-1))
        save(ready(), path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (whole, [path.name])
    path.write_bytes(whole[:-30])
    with pytest.raises(ValueError, match=f"w{suffix} is not a whole"):
        load(ready(), path)
    with pytest.raises(ValueError, match="no suffix that names a format"):
        save(ready(), tmp_path / "w.pt")
