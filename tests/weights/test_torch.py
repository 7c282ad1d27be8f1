"""The files in fixtures/pytorch, and the outputs that they must give, are PyTorch's own."""

import runpy
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn, rnn

from estimator import Estimator
from estimator.handlers import WarmStartHandler
from estimator.weights import load, save

safetensors = pytest.importorskip("safetensors.numpy")

FOLDER = Path(__file__).parent / "fixtures" / "pytorch"
EXPECTED = safetensors.load_file(FOLDER / "expected.safetensors")


class Net(nn.Block):
    def __init__(self, run=None, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def chain(*layers):
    net = nn.Sequential()
    net.add(*layers)
    return net


def recurrent(layer):
    return Net(lambda net, x: net.rnn(x), rnn=layer)


def cnn():
    """Its activations and its flatten are parts of other layers."""
    return chain(
        *(nn.Conv2D(4, 3, activation="relu"), nn.BatchNorm(), nn.PReLU(in_channels=4)),
        *(nn.Conv2D(6, (1, 2), groups=2, use_bias=False), nn.MaxPool2D(2)),
        *(nn.Dense(4, "tanh"), nn.Dropout(0.5), nn.Dense(4, "tanh"), nn.Dense(4), nn.PReLU()),
    )


def tagger():
    return Net(
        lambda net, x: net.head(net.lower(net.upper(net.words(x)))),
        words=nn.Embedding(7, 3),
        upper=chain(recurrent(rnn.LSTM(2, 2, "NTC", bidirectional=True))),
        lower=recurrent(rnn.GRU(3, layout="NTC")),
        head=nn.Dense(2, flatten=False),
    )


def cells():
    def run(net, x):
        for cell in (net.rnn, net.lstm, net.gru):
            x, _ = cell.unroll(len(x), x, layout="TNC", merge_outputs=True)
        return x[-1]

    return Net(run, rnn=rnn.RNNCell(2), lstm=rnn.LSTMCell(3), gru=rnn.GRUCell(2))


def tied():
    encoder = nn.Embedding(7, 3)
    return Net(
        lambda net, x: net.decoder(net.twice(net.encoder(x))),
        encoder=encoder,
        twice=chain(*[nn.Dense(3, flatten=False)] * 2),
        decoder=nn.Dense(7, use_bias=False, flatten=False, params=encoder.params),
    )


def unbiased():
    net = recurrent(rnn.LSTM(2, 2, i2h_bias_initializer="ones"))
    net.collect_params(".*bias").setattr("grad_req", "null")
    return net


def own_arrays():
    net = Net(
        lambda net, x: net.fc(x * net.gamma.data(x.context) + net.table.data(x.context)),
        fc=nn.Dense(2),
    )
    net.gamma = net.params.get("gamma", shape=(3,))
    net.table = net.params.get_constant("table", np.zeros((1, 3)))
    return net


OFF = {"scale": False, "center": False}
TWINS = {
    "cnn": cnn,
    "conv1d": lambda: chain(nn.Conv1D(4, 2), nn.Conv1DTranspose(6, 3, 2, groups=2, in_channels=4)),
    "conv3d": lambda: chain(nn.Conv3D(3, (1, 2, 3)), nn.BatchNorm()),
    "transposed": lambda: chain(
        nn.Conv2DTranspose(3, (2, 3), 2), mx.gluon.contrib.nn.SyncBatchNorm(num_devices=1)
    ),
    "norms": lambda: chain(
        *(nn.InstanceNorm(), nn.LayerNorm(), nn.BatchNorm(**OFF), nn.LayerNorm(center=False)),
        *(nn.LayerNorm(**OFF), nn.InstanceNorm(**OFF), nn.GroupNorm(**OFF)),
    ),
    "groups": lambda: chain(
        nn.GroupNorm(2), nn.Conv1D(6, 1, groups=2, activation="relu"), nn.GroupNorm(3)
    ),
    "tagger": tagger,
    "gru": lambda: recurrent(rnn.GRU(2, 3, bidirectional=True)),
    "relu": lambda: recurrent(rnn.RNN(3, 2)),
    "deep": lambda: recurrent(rnn.RNN(2, 11, "tanh", bidirectional=True)),
    "unbiased": unbiased,
    "projected": lambda: recurrent(rnn.LSTM(3, 2, bidirectional=True, projection_size=2)),
    "cells": cells,
    "tied": tied,
    "own_arrays": own_arrays,
}


def file_of(name):
    return FOLDER / f"{name}.safetensors"


def ready(net, context=None):
    net.initialize(mx.init.Normal(0.5), ctx=context)
    return net


def output_of(net, name, context=None):
    return net(mx.nd.array(EXPECTED[f"{name}.input"], context, "float32")).asnumpy()


def assert_pytorchs_output(net, name, context=None):
    expected = EXPECTED[f"{name}.output"]
    np.testing.assert_allclose(output_of(net, name, context), expected, rtol=1e-4, atol=2e-5)


def saved(net, folder):
    save(net, folder / "saved.safetensors", layout="torch")
    return safetensors.load_file(folder / "saved.safetensors")


def assert_pytorchs_file(actual, name):
    expected = safetensors.load_file(file_of(name))
    assert sorted(actual) == sorted(expected)
    for key, array in expected.items():
        assert (actual[key].shape, actual[key].dtype) == (array.shape, array.dtype), key
        if not key.endswith("num_batches_tracked"):
            np.testing.assert_array_equal(actual[key], array, key)


def written(folder, arrays, suffix=".safetensors"):
    arrays = {key: np.array(array, "float32") for key, array in arrays.items()}
    if suffix == ".npz":
        np.savez(folder / "w.npz", **arrays)
    else:
        safetensors.save_file(arrays, folder / "w.safetensors")
    return folder / f"w{suffix}"


@pytest.mark.parametrize("layout", ["mxnet", "torch"])
@pytest.mark.parametrize("name", TWINS)
def test_a_file_gives_pytorchs_outputs_and_is_saved_as_it_was(tmp_path, name, layout):
    net = ready(TWINS[name]())
    load(net, file_of(name), layout=layout)
    assert_pytorchs_output(net, name)
    assert_pytorchs_file(saved(net, tmp_path), name)
    again = ready(TWINS[name]())
    load(again, tmp_path / "saved.safetensors")
    assert_pytorchs_output(again, name)


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("name", TWINS)
def test_pytorch_itself_loads_what_is_saved(tmp_path, name):
    torch = pytest.importorskip("torch")
    net = ready(TWINS[name]())
    output_of(net, name)
    for parameter in net.collect_params().values():
        if parameter.grad_req != "null" or "running" in parameter.name:
            parameter.set_data(mx.nd.random.uniform(0.1, 0.6, parameter.shape))
        elif name == "unbiased":
            parameter.set_data(mx.nd.zeros(parameter.shape))
    model = runpy.run_path(FOLDER.with_name("make_torch.py"))["MODELS"][name]()[0].eval()
    model.load_state_dict({key: torch.tensor(x) for key, x in saved(net, tmp_path).items()})
    expected = model(torch.tensor(EXPECTED[f"{name}.input"])).tolist()
    np.testing.assert_allclose(output_of(net, name), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.operators
@pytest.mark.parametrize("name", ["cnn", "groups", "tied"])
def test_weights_come_from_and_go_to_gpus(tmp_path, name):
    gpus = [mx.gpu(index) for index in range(min(2, mx.context.num_gpus()))]
    net = ready(TWINS[name](), gpus)
    load(net, file_of(name))
    assert_pytorchs_output(net, name, gpus[-1])
    assert_pytorchs_file(saved(net, tmp_path), name)


@pytest.mark.gpu
@pytest.mark.operators
def test_recurrent_layers_in_float16_come_from_and_go_to_a_gpu(tmp_path):
    net = tagger()
    net.cast("float16")
    load(ready(net, mx.gpu()), file_of("tagger"))
    assert_pytorchs_file(saved(net, tmp_path), "tagger.float16")


def test_a_recurrent_layer_that_is_the_whole_net(tmp_path):
    arrays = {k.removeprefix("rnn."): x for k, x in safetensors.load_file(file_of("gru")).items()}
    net = rnn.GRU(2, 3, bidirectional=True)
    load(net, written(tmp_path, arrays))
    assert_pytorchs_output(net, "gru")
    assert sorted(saved(net, tmp_path)) == sorted(arrays)


def test_a_recurrent_layer_too_deep_for_mxnet_to_name_has_names_like_the_others(tmp_path):
    deep, shallow = (ready(chain(rnn.GRU(1, depth, input_size=1))) for depth in (11, 10))
    save(deep, tmp_path / "w.npz")
    with np.load(tmp_path / "w.npz") as file:
        assert list(file)[:40] == list(shallow._collect_params_with_prefix())
        assert list(file)[-1] == "0._unfused.10.h2h_bias"


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("cnn.wrapped.safetensors", {}),
        ("cnn.values.npz", {"layout": "torch"}),
        ("tied.once.safetensors", {"layout": "torch"}),
        ("tied.once.safetensors", {}),
    ],
)
def test_other_ways_to_save_a_state_dict(file, options):
    name = file.split(".")[0]
    net = ready(TWINS[name]())
    load(net, FOLDER / file, **options)
    assert_pytorchs_output(net, name)


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_a_file_of_half_precision(kind):
    net = ready(tagger())
    load(net, file_of(f"tagger.{kind}"))
    expected = EXPECTED[f"tagger.{kind}.output"]
    np.testing.assert_allclose(output_of(net, "tagger"), expected, atol=1e-5)


def test_a_net_in_float16_is_saved_so(tmp_path):
    net = tagger()
    net.cast("float16")
    load(net, file_of("tagger"))
    assert_pytorchs_file(saved(net, tmp_path), "tagger.float16")


@pytest.mark.parametrize("name", ["gru", "deep", "unbiased", "projected", "cells", "groups"])
def test_a_sorted_file_loads_by_order(name):
    net = ready(TWINS[name]())
    load(chain(net), file_of(name), match="order")
    assert_pytorchs_output(net, name)


def test_layers_that_sort_in_another_order_go_to_those_that_they_fit():
    net = ready(tagger())
    output_of(net, "tagger")
    load(chain(net), file_of("tagger"), match="order")
    assert_pytorchs_output(net, "tagger")


def test_layers_that_sorting_may_have_swapped_are_doubted(tmp_path):
    one = safetensors.load_file(file_of("relu"))
    arrays = {f"{part}.{key}": x for part in ("encoder", "decoder") for key, x in one.items()}
    net = chain(rnn.RNN(3, 2), rnn.RNN(3, 2))
    with pytest.warns(UserWarning, match="decoder.rnn and encoder.rnn would fit in each other's"):
        load(net, written(tmp_path, arrays), match="order")
    load(net, written(tmp_path, arrays, ".npz"), match="order")


def dense_arrays(**shapes):
    """Layers whose arrays are all 1, all 2 and so on."""
    arrays = {}
    for value, (name, shape) in enumerate(shapes.items(), 1):
        arrays[f"{name}.weight"] = np.full(shape, value)
        arrays[f"{name}.bias"] = np.full(shape[0], value)
    return arrays


def test_a_new_head_is_skipped_by_order_though_it_sorts_first(tmp_path):
    path = written(tmp_path, dense_arrays(fc1=(4, 2), fc2=(4, 4), classifier=(3, 4)))
    net = chain(*(nn.Dense(x, in_units=y) for x, y in [(4, 2), (4, 4), (5, 4)]))
    report = load(net, path, match="order", skip=True, layout="torch")
    assert list(report.mismatched) == ["2.weight", "2.bias"]
    assert [net[index].bias.data()[0].asscalar() for index in (0, 1)] == [1, 2]


def test_a_layer_that_the_net_lacks_shifts_nothing_unnoticed(tmp_path):
    path = written(tmp_path, dense_arrays(a=(4, 2), b=(3, 4), c=(4, 3), d=(4, 3)), ".npz")
    options = {"match": "order", "skip": True, "layout": "torch"}
    net = chain(nn.Dense(4, in_units=2), nn.Dense(4, in_units=3), nn.Dense(4, in_units=3))
    assert load(net, path, **options).loaded == ["0.weight", "0.bias"]
    net = chain(nn.Dense(4, in_units=2), nn.Dense(3, in_units=4), nn.Dense(4, in_units=3))
    with pytest.warns(UserWarning, match="c and d would fit in each other's place"):
        load(net, path, **options)


def test_arrays_that_the_layers_divide_otherwise_go_by_position_with_a_warning(tmp_path):
    arrays = {"a.matrix": np.ones((2, 2)), "a.offset": [2, 2], "b.weight": [3]}
    net = chain(nn.Dense(2), nn.PReLU())
    with pytest.warns(UserWarning, match="by their positions alone"):
        load(net, written(tmp_path, arrays), match="order")
    assert net[1].alpha.data().asscalar() == 3


def test_a_part_of_a_sequential_is_skipped_without_a_shift():
    net = cnn()[:8]
    report = load(net, file_of("cnn"), skip=True)
    assert (report.missing, report.unexpected) == ([], ["12.bias", "12.weight", "13.weight"])
    expected = safetensors.load_file(file_of("cnn"))["10.weight"]
    np.testing.assert_array_equal(net[7].weight.data().asnumpy(), expected)


@pytest.mark.parametrize(
    ("indices", "layout", "values"),
    [
        ("024", "mxnet", {0: 1, 1: 2, 2: 3}),
        ("02", "torch", {0: 1, 1: 2}),
        ("02", "mxnet", {0: 1, 2: 2}),  # nothing shows that this is PyTorch's
        ("012", "torch", {0: 1, 1: 2, 2: 3}),  # as from a ModuleList
    ],
)
def test_the_file_shows_whether_activations_have_indices(tmp_path, indices, layout, values):
    net = ready(chain(*(nn.Dense(2, "relu", in_units=2) for _ in range(3))))
    path = written(tmp_path, dense_arrays(**dict.fromkeys(indices, (2, 2))))
    load(net, path, skip=True, layout=layout)
    biases = [layer.bias.data()[0].asscalar() for layer in net]
    assert biases == [values.get(index, 0) for index in range(3)]


def test_a_kernel_with_its_channels_last(tmp_path):
    net = chain(nn.Conv2D(2, 3, layout="NHWC", in_channels=3))
    load(net, file_of("square_kernel"), layout="torch")
    # MXNet cannot run this layer on a CPU, so the sum for the first pixel is written out.
    corner = EXPECTED["square_kernel.input"].transpose(0, 2, 3, 1)[:, :3, :3]
    kernel, bias = net[0].weight.data().asnumpy(), net[0].bias.data().asnumpy()
    expected = EXPECTED["square_kernel.output"][..., 0, 0]
    np.testing.assert_allclose(np.einsum("nhwc,ohwc->no", corner, kernel) + bias, expected, 1e-4)
    assert_pytorchs_file(saved(net, tmp_path), "square_kernel")
    load(net, tmp_path / "saved.safetensors")
    np.testing.assert_array_equal(net[0].weight.data().asnumpy(), kernel)


def test_gluons_own_file_is_not_converted(tmp_path):
    def make():
        return ready(nn.Conv2D(2, 3, layout="NHWC", in_channels=3, activation="relu"))

    source, target = (chain(*[make()] * 2) for _ in range(2))
    source.save_parameters(str(tmp_path / "w.params"))
    load(target, tmp_path / "w.params")
    assert (target[0].weight.data().asnumpy() == source[0].weight.data().asnumpy()).all()


def test_a_flattened_image_with_its_channels_last_is_warned_of(tmp_path):
    net = ready(chain(nn.Conv2D(2, 3, layout="NHWC", in_channels=3), nn.Dense(1, in_units=8)))
    with pytest.warns(UserWarning, match="inputs of the layer 2 keep their order"):
        saved(net, tmp_path)
    with pytest.warns(UserWarning, match="inputs of the layer 2 keep their order"):
        load(net, tmp_path / "saved.safetensors")


def test_a_gamma_that_mxnet_ignores_is_warned_of_and_saved_as_ones(tmp_path):
    net = chain(nn.Conv3D(3, (1, 2, 3)), nn.BatchNorm(scale=False))
    with pytest.warns(UserWarning, match="1.weight has no effect.*scale=True"):
        load(net, file_of("conv3d"))
    assert saved(net, tmp_path)["1.weight"].tolist() == [1, 1, 1]


def test_an_instance_norm_without_arrays_loads_unless_the_nets_has_learned(tmp_path):
    path = written(tmp_path, dense_arrays(**{"0": (2, 2)}))
    net = chain(nn.Dense(2), nn.InstanceNorm(in_channels=2))
    load(net, path)
    assert net[1].gamma.data().asnumpy().tolist() == [1, 1]
    net[1].beta.set_data(mx.nd.ones(2))
    assert load(net, path, skip=True).missing == ["1.gamma", "1.beta"]


def test_only_a_layer_without_any_bias_gets_zeros(tmp_path):
    arrays = safetensors.load_file(file_of("relu"))
    del arrays["rnn.bias_hh_l1"]
    with pytest.raises(ValueError, match="1.h2h_bias is not in the file"):
        load(TWINS["relu"](), written(tmp_path, arrays))
    with pytest.raises(ValueError, match="rnn.weight_hh_l1 is not in the net"):
        load(recurrent(rnn.RNN(3)), file_of("relu"))


def test_a_scale_for_each_channel_of_a_group_is_refused(tmp_path):
    path = written(tmp_path, {"weight": [1, 1, 2, 3], "bias": [0, 0, 1, 1]})
    with pytest.raises(ValueError, match="gamma differs within a group"):
        load(nn.GroupNorm(2), path)


def test_a_group_norm_whose_channels_are_in_doubt(tmp_path):
    norm = ready(nn.GroupNorm(2))
    with pytest.raises(ValueError, match="how many channels the net gets.*in_channels"):
        saved(norm, tmp_path)
    net = chain(chain(ready(nn.Conv1D(4, 1, in_channels=1))), chain(norm))
    with pytest.warns(UserWarning, match="1.0 is taken to get 4 channels"):
        saved(net, tmp_path)
    norm.in_channels = 6
    assert saved(net, tmp_path)["1.0.weight"].shape == (6,)
    norm.in_channels = 5
    with pytest.raises(ValueError, match="5 channels do not make the 2 groups"):
        saved(net, tmp_path)


def test_weights_that_only_the_net_ties_are_warned_of(tmp_path):
    arrays = safetensors.load_file(file_of("tied"))
    arrays["decoder.weight"] = arrays["decoder.weight"] + 1
    with pytest.warns(UserWarning, match="encoder.weight and decoder.weight differ"):
        load(tied(), written(tmp_path, arrays), layout="torch")


def test_a_scalar_loads_into_an_array_of_one(tmp_path):
    net = Net(temperature=mx.gluon.Parameter("temperature", shape=(1,)))
    load(net, written(tmp_path, {"temperature": 3}), layout="torch")
    assert net.temperature.data().asscalar() == 3


def test_what_cannot_be_saved_for_pytorch(tmp_path):
    net = ready(nn.Dense(1, in_units=1))
    with pytest.raises(ValueError, match="name it w.safetensors and not w.pt"):
        save(net, tmp_path / "w.pt", layout="torch")
    with pytest.raises(ValueError, match="layout is 'tensorflow'"):
        save(net, tmp_path / "w.h5", layout="tensorflow")
    data = mx.sym.var("data", dtype="float32")
    with pytest.raises(ValueError, match="SymbolBlock"):
        saved(nn.SymbolBlock(net(data), data, net.collect_params()), tmp_path)
    assert not list(tmp_path.iterdir())
    net.params.get("loose", shape=(1,))
    with pytest.warns(UserWarning, match="leaves out dense.*_loose"):
        saved(net, tmp_path)


def test_a_pickle_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match="never read.*safetensors.torch.save_model"):
        load(nn.Dense(1), "model.pth")


@pytest.mark.parametrize("source", ["w.params", "w.npz", "w.h5", "w.safetensors", None])
def test_gluons_own_weights_are_not_taken_for_pytorchs(tmp_path, source):
    """By PyTorch's indices, the old head would fill the new one."""
    if source == "w.h5":
        pytest.importorskip("h5py")
    old = ready(chain(nn.Dense(2, "relu", in_units=2), nn.Dropout(0.5), nn.Dense(2, in_units=2)))
    net = chain(nn.Dense(2, "relu"), nn.Dense(2))
    if source:
        save(old, tmp_path / source)
    start = WarmStartHandler(tmp_path / source if source else old, skip=True)
    trainer = mx.gluon.Trainer(ready(net).collect_params(), "sgd")
    est = Estimator(net, mx.gluon.loss.L2Loss(), trainer=trainer)
    est.fit((np.ones((2, 2)), np.ones((2, 2))), epochs=1, batch_size=2, event_handlers=[start])
    assert start.report.loaded == ["0.weight", "0.bias"]
    assert start.report.missing == ["1.weight", "1.bias"]
