"""Files that the real Keras wrote, against its own outputs. See fixtures/make_keras.py."""

import random
import zipfile
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd
from mxnet.gluon import nn, rnn

from estimator import weights

import keras_twins as twins
from keras_twins import Wired, batch_norm, chain, conv, dense

KERAS_2 = ["2/{}.h5", "2/{}.model.h5", "2/{}.weights.h5", "2/{}.npz"]
KERAS_3 = ["3/{}.weights.h5", "3/{}.model.h5", "3/{}.keras", "3/{}.npz"]
EACH_KIND = ["2/{}.h5", "3/{}.weights.h5", "3/{}.npz"]


class Files:
    def __init__(self, folder):
        self.folder = folder

    def load(self, net, model, form="3/{}.weights.h5", **options):
        return weights.load(net, self.folder / form.format(model), layout="tensorflow", **options)

    def example(self, model, form="3"):
        """Keras's input and output, with their channels first."""
        with np.load(self.folder / form[0] / f"{model}.expected.npz") as file:
            return [x.transpose(0, 3, 1, 2) if x.ndim == 4 else x for x in (file["x"], file["y"])]

    def arrays(self, model, form="3"):
        with np.load(self.folder / form[0] / f"{model}.npz") as file:
            return list(file.values())

    def check(self, net, model, form="3/{}.weights.h5", run_first=False, **options):
        x, expected = self.example(model, form)
        net.initialize()
        if run_first:
            net(nd.array(x))
        self.load(net, model, form, **options)
        np.testing.assert_allclose(net(nd.array(x)).asnumpy(), expected, atol=1e-4)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    pytest.importorskip("h5py")
    folder = tmp_path_factory.mktemp("keras")
    for version in "23":
        with zipfile.ZipFile(Path(__file__).parent / "fixtures" / f"keras{version}.zip") as archive:
            archive.extractall(folder / version)
    return Files(folder)


MODELS = "cnn norm_after_flatten convolutions norms group_norm deep nested residual joined decoder"


@pytest.mark.parametrize(
    "model, form",
    [
        (model, form)
        for model in [*MODELS.split(), "subclassed", "recurrent", "text"]
        for form in KERAS_2 + KERAS_3
        if (model, form) != ("subclassed", "2/{}.model.h5")  # Keras 2 cannot write it
    ],
)
def test_the_twin_gives_keras_outputs(files, model, form):
    files.check(getattr(twins, model)(), model, form)


@pytest.mark.parametrize("form", EACH_KIND)
@pytest.mark.parametrize("model", ["cnn", "nested", "subclassed"])
def test_so_does_a_hybridized_twin_that_has_run_and_is_matched_by_order(files, model, form):
    net = getattr(twins, model)()
    net.hybridize()
    files.check(net, model, form, run_first=True, match="order")


@pytest.mark.parametrize("form", EACH_KIND)
def test_cells_take_the_weights_of_recurrent_layers(files, form):
    files.check(twins.recurrent_cells(), "recurrent", form)


@pytest.mark.parametrize("form", EACH_KIND)
def test_an_imperative_net_is_followed_too(files, form):
    files.check(twins.ImperativeCnn(), "cnn", form)


@pytest.mark.parametrize("form", ["2/{}.h5", "3/{}.weights.h5"])
def test_layers_go_in_the_order_of_their_calls_and_not_of_their_declaration(files, form):
    def wiring(net, F, x):
        for name in sorted(net._children):
            x = getattr(net, name)(x)
        return x

    files.check(Wired(wiring, **{name: dense() for name in "lkjihgfedcba"}), "deep", form)


@pytest.mark.parametrize("form", ["2/{}.h5", "2/{}.model.h5", "3/{}.weights.h5", "3/{}.keras"])
def test_names_tell_parallel_layers_apart(files, form):
    files.check(twins.towers(), "towers", form)


def test_a_prefix_is_a_name_too(files):
    left, right = dense(prefix="left_"), dense(prefix="right_")
    wiring = lambda net, F, x: net.c(F.concat(net.b(x), net.a(x)))  # noqa: E731
    files.check(Wired(wiring, a=left, b=right, c=dense(2)), "towers")


@pytest.mark.parametrize("form", EACH_KIND)
def test_without_names_parallel_layers_are_doubted(files, form):
    with pytest.warns(UserWarning, match="would fit in each other's place"):
        files.load(twins.towers(), "towers", form, match="order")


def test_frozen_layers_that_keras_2_lists_last_go_to_their_places(files):
    files.check(twins.partly_frozen(), "partly_frozen", "2/{}.model.h5")
    with pytest.warns(UserWarning, match="each other's place"):  # only their names show the order
        files.check(twins.partly_frozen(), "partly_frozen", "2/{}.h5")


def test_a_flat_twin_of_nested_models_is_doubted_where_the_file_has_no_order(files):
    def flat():
        stages = (each for _ in range(3) for each in (conv(), batch_norm()))
        return chain(*stages, conv(), nn.GlobalAvgPool2D(), dense())

    files.check(flat(), "nested", "3/{}.keras")
    with pytest.warns(UserWarning, match="each other's place"):
        files.load(flat(), "nested")


def cnn_with(step):
    features = conv(), batch_norm(), nn.Activation("relu"), nn.MaxPool2D()
    return chain(*features, nn.HybridLambda(step), dense(), nn.Dense(2))


@pytest.mark.parametrize(
    "step, is_reordered",
    [
        (lambda F, x: x, True),
        (lambda F, x: x.reshape((-1, 48)), True),
        (lambda F, x: x.reshape((0, 0, -1)), True),
        (lambda F, x: x.transpose((0, 2, 3, 1)), False),
        (lambda F, x: x.swapaxes(1, 2).swapaxes(2, 3).flatten(), False),
    ],
)
def test_rows_are_reordered_unless_the_net_transposes_and_a_script_is_told(
    files, caplog, step, is_reordered
):
    files.check(cnn_with(step), "cnn")
    assert ("Reordered the features of 5.weight" in caplog.text) == is_reordered


def test_a_channels_last_net_keeps_keras_order(files):
    net = chain(conv(layout="NHWC"), batch_norm(axis=3), nn.MaxPool2D(layout="NHWC"))
    net.add(dense(), nn.Dense(2))
    files.load(net, "cnn")
    arrays = files.arrays("cnn")
    np.testing.assert_array_equal(net[0].weight.data().asnumpy(), arrays[0].transpose(3, 0, 1, 2))
    np.testing.assert_array_equal(net[3].weight.data().asnumpy(), arrays[6].T)


class NeedsArrays(twins.ImperativeCnn):
    def flat(self, x):
        return x.reshape((x.shape[0], -1))


@pytest.mark.parametrize("make", [NeedsArrays, lambda: cnn_with(lambda F, x: x.swapaxes(2, 3))])
def test_a_flatten_that_cannot_be_followed_is_warned_of(files, make):
    with pytest.warns(UserWarning, match=r"(hidden|5).weight.* were left in Keras's order"):
        files.load(make(), "cnn")


def test_so_is_a_reshape_into_a_map(files):
    net = nn.Sequential()
    net.add(dense(24), batch_norm(), nn.Lambda(lambda x: x.reshape((x.shape[0], 4, 3, 2))))
    net.add(nn.Conv2DTranspose(2, 2, strides=2))
    with pytest.warns(UserWarning, match="0.weight were left in Keras's order"):
        files.load(net, "decoder")


@pytest.mark.parametrize("form", ["2/{}.h5", "3/{}.weights.h5", "3/{}.keras"])
def test_a_model_that_moves_its_channels_first_keeps_its_order(files, form):
    with pytest.warns(UserWarning, match="1.weight were left in Keras's order"):
        files.check(chain(conv(2), dense()), "permuted", form)


def test_tracing_leaves_no_mark_on_the_net(files):
    net, calls = twins.ImperativeCnn(), []
    net.conv.register_forward_hook(lambda *_: calls.append(1))
    before = int(nn.Dense(1).name.removeprefix("dense"))
    files.check(net, "cnn")
    assert (calls, "forward" in vars(net), nn.Dense(1).name) == ([1], False, f"dense{before + 1}")


@pytest.mark.parametrize("form", EACH_KIND)
@pytest.mark.parametrize(
    "model, make, reason",
    [
        ("old_gru", lambda: rnn.GRU(3), "reset_after=False"),
        ("group_norm", lambda: chain(conv(), nn.GroupNorm(2)), "differ within a group"),
        ("prelu_by_position", lambda: chain(conv(), nn.PReLU(in_channels=4)), "each position"),
    ],
)
def test_what_gluon_cannot_hold_is_refused(files, form, model, make, reason):
    with pytest.raises(ValueError, match=reason):
        files.load(make(), model, form)


def test_a_scale_that_batch_norm_would_ignore_is_refused(files):
    net = chain(conv(), batch_norm(scale=False), nn.MaxPool2D(), dense(), nn.Dense(2))
    with pytest.raises(ValueError, match="give it scale=True"):
        files.load(net, "cnn")


def test_a_missing_scale_is_filled_in_only_where_the_file_names_its_arrays(files):
    def make():
        net = twins.norms()
        return chain(net[0], batch_norm(), net[2], batch_norm(), *net[4:])

    files.check(make(), "norms", "2/{}.h5")
    with pytest.raises(ValueError, match="has 3 in the file: check the layer's scale, center"):
        files.load(make(), "norms")


@pytest.mark.parametrize("form", ["2/{}.model.h5", "3/{}.keras"])
def test_recorded_settings_that_differ_are_warned_of(files, form):
    net = chain(conv(), nn.BatchNorm(), nn.MaxPool2D(), dense(), nn.Dense(2))
    with pytest.warns(UserWarning, match="epsilon=0.001 in the file and 1e-05 in the net"):
        files.load(net, "cnn", form)
    with pytest.warns(UserWarning, match="activation='tanh' in the file and 'relu' in the net"):
        files.load(chain(rnn.RNN(3), *twins.recurrent()[1:]), "recurrent", form)


def test_statistics_that_a_bare_list_has_out_of_place_are_warned_of(tmp_path):
    scale, shift, mean, variance = np.ones(3), -np.ones(3), np.zeros(3), np.ones(3)
    np.savez(tmp_path / "w.npz", scale, shift, scale, shift, mean, variance)
    with pytest.warns(UserWarning, match="negative variances"):
        weights.load(chain(nn.BatchNorm(), nn.LayerNorm()), tmp_path / "w.npz", layout="tensorflow")


def test_a_list_with_recurrent_arrays_that_a_script_converted_loads_as_before(tmp_path):
    arrays = [np.random.rand(*shape).astype("f") for shape in ((9, 2), (9, 3), (9,), (9,), (3, 3))]
    np.savez(tmp_path / "w.npz", *arrays)
    net = chain(rnn.GRU(3), nn.Dense(3, use_bias=False, flatten=False))
    weights.load(net, tmp_path / "w.npz", layout="tensorflow")
    for parameter, array in zip(net.collect_params().values(), [*arrays[:4], arrays[4].T]):
        np.testing.assert_array_equal(parameter.data().asnumpy(), array)


# The file's layers put out 5, 6, 6, 6, 7 and 2 features. Each of the net's is given as its width,
# and the index of the file's layer that it is, or None for a new one.
@pytest.mark.filterwarnings("ignore:Nothing was loaded into")
@pytest.mark.parametrize("form", EACH_KIND)
@pytest.mark.parametrize(
    "inputs, widths, origins, whole",
    [
        (5, [6, 6, 6, 7, 2], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]),
        (4, [5, 6, 6, 7, 2], [0, 1, 3, 4, 5], [0, 1, 4, 5]),
        (4, [5, 6, 6, 6, 7], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
        (4, [4, 5, 6, 6, 6, 7, 2], [None, 0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]),
        (4, [5, 6, 6, 6, 6, 7, 2], [0, 1, None, 2, 3, 4, 5], [0, 1, 4, 5]),
        (4, [5, 6, 6, 6, 7, 2, 2], [0, 1, 2, 3, 4, 5, None], [0, 1, 2, 3, 4, 5]),
        (3, [5, 6, 6, 6, 7, 2], [0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5]),
        (4, [5, 9, 6, 6, 7, 2], [0, 1, 2, 3, 4, 5], [0, 3, 4, 5]),
        (4, [5, 6, 6, 6, 7, 3], [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4]),
    ],
    ids=[f"{x} {y}" for x in ("removed", "added", "resized") for y in ("first", "middle", "last")],
)
def test_skipping_shifts_no_layer_onto_another(files, form, inputs, widths, origins, whole):
    net = chain(*(dense(units, in_units=size) for size, units in zip([inputs, *widths], widths)))
    net.initialize("zeros")
    report, arrays = files.load(net, "ladder", form, skip=True), files.arrays("ladder", form)
    for name in report.loaded:
        index, role = name.split(".")
        expected = arrays[2 * origins[int(index)] + (role == "bias")].T
        np.testing.assert_array_equal(getattr(net[int(index)], role).data().asnumpy(), expected)
    assert [x for i, x in enumerate(origins) if f"{i}.weight" in report.loaded] == whole


@pytest.mark.parametrize("form", EACH_KIND)
def test_skipping_tells_of_layers_that_it_cannot_place(files, form):
    with pytest.warns(UserWarning, match="Nothing was loaded into 0, 1, 2, and 8 more"):
        report = files.load(twins.deep()[:11], "deep", form, skip=True)
    assert report.loaded == []


@pytest.mark.parametrize("form", EACH_KIND)
def test_a_nested_backbone_loads_under_a_new_head(files, form):
    whole, net = twins.nested(), chain(*twins.nested()[:-1], dense(9))
    files.check(whole, "nested", form)
    report = files.load(net, "nested", form, skip=True)
    assert (report.missing, list(report.mismatched)) == ([], ["5.weight", "5.bias"])
    x = nd.array(files.example("nested", form)[0])
    np.testing.assert_array_equal(net[:-1](x).asnumpy(), whole[:-1](x).asnumpy())


def test_keras_archives_are_not_written_and_shards_get_a_remedy(tmp_path):
    with pytest.raises(ValueError, match="can only be read"):
        weights.save(chain(), tmp_path / "model.keras")
    with pytest.raises(ValueError, match="without max_shard_size"):
        weights.load(chain(), tmp_path / "model.weights.json")


@pytest.mark.parametrize("model", ["cnn", "recurrent"])
def test_a_float16_net_gets_the_rounded_weights(files, model):
    full, half = getattr(twins, model)(), getattr(twins, model)()
    half.cast("float16")
    files.check(full, model)
    files.load(half, model)
    for ours, exact in zip(half.collect_params().values(), full.collect_params().values()):
        assert (ours.data().dtype == np.float16) == ("batchnorm" not in ours.name)
        assert (ours.data().asnumpy() == exact.data().asnumpy().astype(ours.dtype)).all()


@pytest.mark.gpu
@pytest.mark.operators
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("float16", 3e-2)])
def test_every_gpu_gives_keras_outputs(files, dtype, tolerance):
    net, gpus = twins.cnn(), [mx.gpu(index) for index in range(min(2, mx.context.num_gpus()))]
    net.cast(dtype)
    net.initialize(ctx=gpus)
    files.load(net, "cnn")
    x, expected = files.example("cnn")
    for gpu in gpus:
        np.testing.assert_allclose(net(nd.array(x, gpu, dtype)).asnumpy(), expected, atol=tolerance)


def test_a_dense_layer_with_a_scale_of_its_own_has_its_kernel_converted(tmp_path):
    net, kernel, scale = nn.Dense(2, use_bias=False), np.array([[1, 2], [3, 4]]), np.array([5, 6])
    net.scale = net.params.get("scale", shape=(2,))
    np.savez(tmp_path / "w.npz", kernel, scale)
    weights.load(net, tmp_path / "w.npz", layout="tensorflow")
    np.testing.assert_array_equal(net.weight.data().asnumpy(), kernel.T)
    np.testing.assert_array_equal(net.scale.data().asnumpy(), scale)


def test_a_net_in_numpy_mode_gives_keras_outputs(files):
    x, expected = files.example("cnn")
    with mx.util.np_shape(), mx.util.np_array():
        net = twins.cnn()
        net.initialize()
        files.load(net, "cnn")
        np.testing.assert_allclose(net(mx.np.array(x)).asnumpy(), expected, atol=1e-4)


def backwards():
    return Wired(lambda net, F, x: net.fc1(net.fc2(x)), fc2=dense(), fc1=dense())


@pytest.mark.parametrize("form", ["2/{}.weights.h5", "3/{}.weights.h5", "3/{}.keras"])
def test_names_count_in_every_copy_of_a_repeated_block(files, form):
    files.check(chain(backwards(), backwards(), backwards()), "stacked", form)
    parts = {"blocks": chain(backwards(), backwards()), "head": backwards()}
    files.check(Wired(lambda net, F, x: net.head(net.blocks(x)), **parts), "repeated", form)


@pytest.mark.parametrize("form", [*EACH_KIND, "2/{}.weights.h5"])
def test_a_users_block_and_gluons_layer_may_stand_for_one_class(files, form):
    by_instance = nn.InstanceNorm(epsilon=twins.EPSILON, scale=True)
    files.check(chain(*twins.group_norm(), conv(), by_instance), "two_group_norms", form)


@pytest.mark.parametrize("form", ["2/{}.weights.h5", "3/{}.weights.h5"])
def test_a_head_with_as_many_layers_is_not_taken_for_the_backbone(files, form):
    head = chain(conv(), batch_norm(), nn.GlobalAvgPool2D(), dense(), dense(2))
    files.check(chain(chain(conv(), batch_norm(), conv(), conv()), head), "backbone_and_head", form)


def test_tracing_fills_no_container_of_the_nets_and_draws_nothing(files):
    def wiring(net, F, x):
        net.maps.append(x)
        net.by_name["input"] = x
        return net.body(x) * random.random() * np.random.rand()

    net = Wired(wiring, body=twins.cnn(), maps=[], by_name={})
    random.seed(0)
    np.random.seed(0)
    files.load(net, "cnn")  # it would warn if the trace had failed
    assert (net.maps, net.by_name) == ([], {})
    assert random.random() == random.Random(0).random()
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_a_symbol_block_is_told_that_nothing_is_converted(tmp_path):
    np.savez(tmp_path / "w.npz", np.eye(2))
    data = mx.sym.var("data", dtype="float32")
    net = nn.SymbolBlock(mx.sym.FullyConnected(data, num_hidden=2, no_bias=True), data)
    with pytest.warns(UserWarning, match="A SymbolBlock has no layers"):
        weights.load(net, tmp_path / "w.npz", layout="tensorflow")


def test_an_error_in_the_net_is_not_blamed_on_the_file(files):
    class Unfinished(nn.HybridSequential):
        @property
        def prefix(self):
            raise NotImplementedError("no prefix")

    with pytest.raises(NotImplementedError, match="no prefix"):
        files.load(chain(dense(), Unfinished()), "deep")
