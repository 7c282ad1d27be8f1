"""`load` gives a net and a loss that train as `Module.fit` does."""

import json
import warnings
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, nd, sym

import estimator
from estimator.adapters import module
from estimator.handlers import CheckpointHandler, GradientUpdateHandler

from module_models import (
    BATCH,
    CASES,
    CLASSES,
    IMAGES,
    ROWS,
    SGD,
    VALUES,
    Case,
    assert_within,
    check_port,
    dense,
    fit_module,
    hidden,
    new_module,
    ported,
    weights_of,
)
from step_runs import compiled_steps
from support import Crash, CrashAt, build, cpus, gpus

ON_GPUS = [pytest.mark.gpu, pytest.mark.operators]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_a_port_ends_with_modules_weights_and_takes_the_compiled_step(name):
    est = check_port(CASES[name]())
    assert min(compiled_steps(est)) > 0, est.explain()


@pytest.mark.parametrize(
    "name, devices",
    [
        *((name, cpus) for name in ("softmax", "pixels, valid", "fix_gamma", "several heads")),
        *(pytest.param(name, gpus, marks=ON_GPUS) for name in ("fix_gamma", "several heads")),
    ],
)
def test_so_it_does_on_several_devices(name, devices):
    est = check_port(CASES[name](), devices(2))
    assert min(compiled_steps(est)) > 0, est.explain()


@pytest.mark.parametrize("optimizer", ["adam", "nag", "rmsprop"])
def test_so_it_does_with_other_optimizers_and_a_schedule(optimizer):
    case = CASES["multipliers"]()

    def settings():
        schedule = mx.lr_scheduler.FactorScheduler(5, 0.5, base_lr=0.01)
        return {"learning_rate": 0.01, "wd": 0.01, "clip_gradient": 0.1, "lr_scheduler": schedule}

    expected = fit_module(new_module(case), case.iterator(), optimizer, settings())
    est = ported(case, None, optimizer, settings())
    est.fit(estimator.Batches(case.iterator()), epochs=3)
    assert_within(weights_of(est), expected)


def test_a_scripts_own_rescale_grad_is_multiplied_by_the_batch_size():
    case = CASES["batch"]()
    expected = fit_module(new_module(case), case.iterator(), settings={**SGD, "rescale_grad": 0.5})
    est = ported(case, settings={**SGD, "rescale_grad": 0.5 * BATCH})
    est.fit(estimator.Batches(case.iterator()), epochs=3)
    assert_within(weights_of(est), expected)


def test_dropout_draws_modules_masks_from_the_same_seed():
    symbol = sym.SoftmaxOutput(dense(sym.Dropout(hidden(), p=0.5)), sym.var("y"))
    case = Case(symbol, {"data": ROWS}, {"y": CLASSES})
    model, est = new_module(case), ported(case)
    mx.random.seed(1)
    expected = fit_module(model, case.iterator())
    mx.random.seed(1)
    est.fit(estimator.Batches(case.iterator()), epochs=3)
    assert_within(weights_of(est), expected)


def test_probabilities_in_place_of_classes_are_explained():
    case = CASES["probabilities"]()._replace(symbol=CASES["softmax"]().symbol, options={})
    new_module(case)
    with pytest.raises(ValueError, match="Pass sparse_label=False"):
        ported(case).fit(estimator.Batches(case.iterator()), epochs=1)


def test_a_block_that_gluon_imported_may_have_tied_weights():
    """Its parameters have no shapes, unlike those of any other block that has run."""
    case = CASES["unrolled"]()
    new_module(case)
    files = ported(case).export("new")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot decide type")
        net = gluon.SymbolBlock.imports(files[0], "data", files[1])
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    est = estimator.Estimator(net, loss, trainer=trainer, context=mx.cpu())
    est.fit(estimator.Batches(case.iterator()), epochs=2)
    assert min(compiled_steps(est)) > 0


def test_fixed_parameters_stay():
    case, fixed = CASES["softmax"](), {"fixed_param_names": ["hidden_weight", "hidden_bias"]}
    expected = fit_module(new_module(case, **fixed), case.iterator())
    est = ported(case, load=fixed)
    est.fit(estimator.Batches(case.iterator()), epochs=3)
    assert_within(weights_of(est), expected)


def test_a_function_can_give_modules_own_shuffled_and_padded_batches():
    case = CASES["softmax"]()._replace(data={"data": ROWS[:29]}, labels={"y": CLASSES[:29]})
    model = new_module(case)
    np.random.seed(1)
    expected = fit_module(model, case.iterator(shuffle=True))
    est = ported(case)
    np.random.seed(1)
    iterator = case.iterator(shuffle=True)

    def batches():
        for batch in iterator:
            yield batch.data, batch.label
        iterator.reset()

    est.fit(estimator.Batches(batches), epochs=3)
    assert_within(weights_of(est), expected)


def test_accumulated_half_batches_train_as_whole_ones():
    case = CASES["sequence"]()
    expected, est = fit_module(new_module(case), case.iterator()), ported(case)
    halves = estimator.Batches(mx.io.NDArrayIter(case.data, case.labels, BATCH // 2))
    est.fit(halves, epochs=3, event_handlers=GradientUpdateHandler(accumulate=2))
    assert_within(weights_of(est), expected)


def typed(dtype):
    scores = sym.Cast(dense(hidden(sym.Cast(sym.var("data"), dtype=dtype))), dtype="float32")
    symbol = sym.SoftmaxOutput(scores, sym.var("y"), use_ignore=True)
    return Case(symbol, {"data": ROWS}, {"y": CLASSES})


@pytest.mark.parametrize(
    "dtype, devices",
    [("float16", cpus), ("float64", cpus), pytest.param("float16", gpus, marks=ON_GPUS)],
)
def test_weights_keep_their_type(dtype, devices):
    if dtype == "float16" and devices is cpus:
        # The CPU has no FullyConnected in float16.
        weight = sym.var("out_weight", shape=(1, 6), dtype=dtype)
        scores = sym.broadcast_mul(sym.Cast(sym.var("data"), dtype=dtype), weight)
        symbol = sym.SoftmaxOutput(sym.Cast(scores, dtype="float32"), sym.var("y"))
        case = Case(symbol, {"data": ROWS}, {"y": CLASSES})
    else:
        case = typed(dtype)
    check_port(case, devices(1), settings={**SGD, "multi_precision": True})


def test_weights_of_another_type_than_the_graphs_are_cast():
    new_module(CASES["softmax"]())
    typed("float16").symbol.save("old-symbol.json")
    net, _ = module.load("old", 0, context=mx.cpu())
    expected = nd.load("old-0000.params")["arg:out_weight"].asnumpy().astype("float16")
    np.testing.assert_array_equal(net.params["out_weight"].data().asnumpy(), expected)
    assert net.params["out_weight"].data().dtype == np.float16


@pytest.mark.gpu
@pytest.mark.operators
def test_the_loss_follows_amps_scale(request):
    case = CASES["valid"]()
    expected = fit_module(new_module(case), case.iterator())
    amp, est = request.getfixturevalue("amp"), ported(case, gpus(1))
    amp.init_trainer(est.trainer)
    est.fit(estimator.Batches(case.iterator()), epochs=3)
    assert_within(weights_of(est), expected)


@pytest.mark.parametrize(
    "name, kind",
    [
        ("softmax", gluon.loss.SoftmaxCrossEntropyLoss),
        ("grad_scale", gluon.loss.SoftmaxCrossEntropyLoss),
        ("linear", gluon.loss.L2Loss),
        ("absolute", gluon.loss.L1Loss),
    ],
)
def test_gluons_kind_of_loss_is_given_where_it_matches(name, kind):
    new_module(CASES[name]())
    assert isinstance(module.load("old", 0)[1], kind)


def test_any_other_loss_names_its_heads_and_has_each_samples_value():
    new_module(CASES["ignored"]())
    net, loss = module.load("old", 0, context=mx.cpu())
    assert repr(loss) == "ModuleLoss(head: SoftmaxOutput)"
    scores = net(nd.array(ROWS))
    expected = gluon.loss.SoftmaxCrossEntropyLoss()(scores, nd.array(CLASSES)).asnumpy()
    values = loss(scores, nd.array(CLASSES)).asnumpy()
    np.testing.assert_allclose(values, expected * (CLASSES != 1), atol=1e-6)
    with pytest.raises(ValueError, match=r"takes the labels \['y'\], and no sample weight"):
        module.load("old", 0)[1](scores, nd.array(CLASSES), nd.array(CLASSES))


def test_the_history_has_a_part_for_each_head():
    history = check_port(CASES["shared label"]()).history
    parts = [history[f"training loss.{index}"][-1] for index in range(2)]
    assert sum(parts) == pytest.approx(history["training loss"][-1])


def test_a_graph_without_a_head_has_no_loss_and_its_one_input_is_found():
    symbol = sym.softmax(dense(sym.var("image")))
    weights = {"out_weight": nd.ones((3, 6)), "out_bias": nd.zeros(3)}
    mx.model.save_checkpoint("old", 0, symbol, weights, {})
    net, loss = module.load(Path("old"), 0, context=mx.cpu())
    assert loss is None
    np.testing.assert_allclose(net(nd.array(ROWS)).asnumpy(), 1 / 3, rtol=1e-6)


def test_a_graph_alone_is_initialised_as_module_would():
    CASES["BatchNorm"]().symbol.save("new-symbol.json")
    net, _ = module.load("new", None)
    net.initialize(mx.init.Constant(0.5))
    net(nd.array(IMAGES))
    model = mx.mod.Module(sym.load("new-symbol.json"))
    model.bind([("data", IMAGES.shape)], [("softmax_label", CLASSES.shape)])
    model.init_params(mx.init.Constant(0.5))
    expected = {name: x.asnumpy() for each in model.get_params() for name, x in each.items()}
    assert_within({name: x.data().asnumpy() for name, x in net.params.items()}, expected, 0)


def test_a_symbol_file_of_2016_is_read():
    """It has no version, options under "param", no BatchNorm states, and the head's first name."""

    def node(op, name, inputs=(), attr=None, **param):
        fields = {"op": op, "name": name, "param": param, "backward_source_id": -1}
        return {**fields, "inputs": [[x, 0] for x in inputs], **({"attr": attr} if attr else {})}

    nodes = [
        node("null", "data"),
        node("null", "fc_weight", attr={"lr_mult": "0.2"}),
        node("FullyConnected", "fc", [0, 1], no_bias="True", num_hidden="3"),
        node("null", "bn_gamma"),
        node("null", "bn_beta"),
        node("BatchNorm", "bn", [2, 3, 4], eps="0.001", fix_gamma="False"),
        node("null", "softmax_label"),
        node("Softmax", "softmax", [5, 6], grad_scale="1"),
    ]
    text = json.dumps({"nodes": nodes, "arg_nodes": [0, 1, 3, 4, 6], "heads": [[7, 0]]})
    case = Case(sym.load_json(text), {"data": ROWS}, {"softmax_label": CLASSES})
    expected = fit_module(new_module(case), case.iterator())
    Path("old-symbol.json").write_text(text)
    est = ported(case)
    est.fit(estimator.Batches(case.iterator()), epochs=3)
    assert est.net.params["fc_weight"].lr_mult == 0.2
    assert_within(weights_of(est), expected)


@pytest.mark.parametrize(
    "name, devices",
    [("fix_gamma", cpus), ("several heads", cpus), pytest.param("fix_gamma", gpus, marks=ON_GPUS)],
)
def test_a_resumed_port_ends_as_an_unbroken_one(name, devices):
    case = CASES[name]()
    new_module(case)

    def run(folder, *handlers):
        est, data = ported(case, devices(1)), estimator.Batches(case.iterator())
        saver = CheckpointHandler(folder, batch_period=3, resume_from_checkpoint=True)
        est.fit(data, data, epochs=3, event_handlers=[saver, *handlers])
        return weights_of(est)

    with pytest.raises(Crash):
        run("broken", CrashAt(7))
    assert_within(run("broken"), run("unbroken"), 0)


def test_predictions_and_an_export_are_the_logits_of_modules_probabilities():
    case = CASES["BatchNorm"]()
    model = new_module(case)
    fit_module(model, case.iterator())
    expected, est = model.predict(case.iterator()).asnumpy(), ported(case)
    est.fit(estimator.Batches(case.iterator()), epochs=3)
    graph, weights = est.export("new")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot decide type")
        imported = gluon.SymbolBlock.imports(graph, "data", weights)
    est.net.save_parameters("own.params")
    reloaded, _ = module.load("old", 0, context=mx.cpu())
    reloaded.load_parameters("own.params")
    images = nd.array(IMAGES)
    for logits in (est.predict(images, batch_size=BATCH), imported(images), reloaded(images)):
        np.testing.assert_allclose(logits.softmax().asnumpy(), expected, atol=1e-6)


@pytest.mark.parametrize(
    "name, inputs",
    [("fix_gamma", {"data": IMAGES}), ("several heads", {"data0": ROWS, "data1": VALUES})],
)
def test_an_onnx_export_gives_the_nets_outputs(name, inputs):
    runtime = pytest.importorskip("onnxruntime")
    est, arrays = check_port(CASES[name]()), list(map(nd.array, inputs.values()))
    est.export_onnx("new.onnx", example=[each[:2] for each in arrays])
    session = runtime.InferenceSession("new.onnx", providers=["CPUExecutionProvider"])
    expected = est.net(*arrays)
    expected = expected if isinstance(expected, list) else [expected]
    outputs = session.run(None, inputs)
    assert len(outputs) == len(expected)
    for output, array in zip(outputs, expected):
        np.testing.assert_allclose(output, array.asnumpy(), atol=1e-5)


def test_a_loaded_net_can_be_part_of_another():
    new_module(CASES["softmax"]())
    net = gluon.nn.HybridSequential()
    net.add(module.load("old", 0, context=mx.cpu())[0], gluon.nn.Dense(3, in_units=3))
    net[1].initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", SGD)
    est = estimator.Estimator(net, gluon.loss.L2Loss(), trainer=trainer, context=mx.cpu())
    losses = est.fit((ROWS, VALUES), epochs=3, batch_size=BATCH)["training loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "name, arguments, message",
    [
        ("softmax", {"data_names": ["image"]}, "data_names has 'image', which the graph lacks"),
        ("softmax", {"label_names": ["y", "y"]}, "label_names repeats 'y'"),
        ("softmax", {"label_names": "data"}, "both an input and a label"),
        ("softmax", {"label_names": []}, "no weights for y.*label_names"),
        ("softmax", {"data_names": ["data", "out_bias"], "epoch": -1}, "epoch"),
        ("softmax", {"fixed_param_names": ["fc"]}, "fixed_param_names has 'fc'"),
        ("several heads", {}, r"has the labels \['z', 'y'\]. Give their order"),
        ("several heads", {"label_names": ["y", "z"]}, "Choose data_names from a, b"),
    ],
)
def test_bad_names_are_explained(name, arguments, message):
    new_module(CASES[name]())
    with pytest.raises(ValueError, match=message):
        module.load("old", **{"epoch": 0, **arguments})


def test_missing_and_damaged_files_are_named():
    new_module(CASES["softmax"]())
    with pytest.raises(FileNotFoundError, match="no file new-symbol.json"):
        module.load("new", 0)
    with pytest.raises(FileNotFoundError, match="old-0002.params.*one of old-0000.params"):
        module.load("old", 2)
    weights, graph = Path("old-0000.params"), Path("old-symbol.json")
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(ValueError, match="old-0000.params is damaged"):
        module.load("old", 0)
    text = graph.read_text()
    astray = [
        json.dumps({**json.loads(text), "heads": [x]}) for x in ([99, 0], [3, 10**8], [3, -1])
    ]
    for damaged in (text[:200], "[]", *astray):
        graph.write_text(damaged)
        with pytest.raises(ValueError, match="old-symbol.json is not a whole symbol file"):
            module.load("old", 0)
    graph.write_text(text.replace("FullyConnected", "Unheard"))
    with pytest.raises(ValueError, match="MXNet cannot read old-symbol.json.*Unheard"):
        module.load("old", 0)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda x: sym.SoftmaxOutput(dense(x), out_grad=True), "out_grad=True"),
        (lambda x: dense(x, weight=sym.var("w", stype="row_sparse")), "w is row_sparse"),
        (lambda x: sym.MakeLoss(sym.BatchNorm(dense(x) - sym.var("label"))), "keeps statistics"),
        (lambda x: dense(x) - sym.var("label"), "no loss head that load knows"),
    ],
)
def test_a_graph_that_cannot_be_trained_alike_is_refused(make, message):
    make(sym.var("data")).save("new-symbol.json")
    with pytest.raises(ValueError, match=message):
        module.load("new", None)


def test_a_sparse_gradient_draws_a_warning():
    sym.Embedding(sym.var("data"), input_dim=3, output_dim=2, sparse_grad=True).save(
        "e-symbol.json"
    )
    with pytest.warns(UserWarning, match="gradient is dense here"):
        module.load("e", None)


def test_class_weights_reach_the_softmax_loss():
    case = CASES["softmax"]()
    new_module(case)

    def run(loss):
        processor = estimator.BatchProcessor(class_weight=[1, 2, 0.5])
        est = ported(case, batch_processor=processor)
        est.loss = loss or est.loss
        history = est.fit(estimator.Batches(case.iterator()), epochs=2)
        return weights_of(est), history["training loss"]

    ours, gluons = run(None), run(gluon.loss.SoftmaxCrossEntropyLoss())
    assert_within(ours[0], gluons[0], 1e-5)
    np.testing.assert_allclose(ours[1], gluons[1], atol=1e-5)


@pytest.mark.parametrize("sparse_label", [True, False])
def test_a_loaded_net_trains_on_smoothed_labels_and_validates_on_plain_ones(sparse_label):
    case = CASES["softmax"]()
    new_module(case)
    sym.SoftmaxOutput(sym.FullyConnected(sym.var("data"), num_hidden=3)).save("any-symbol.json")

    def smooth(batch):
        return batch[0], nd.one_hot(batch[1], 3, on_value=0.75, off_value=0.125)

    def run(loss):
        est = ported(case, batch_processor=estimator.BatchProcessor(train_transform=smooth))
        est.loss = est.val_loss = loss
        history = est.fit(*(estimator.Batches(case.iterator()) for _ in range(2)), epochs=2)
        return weights_of(est), [history[f"{role} loss"] for role in ("training", "validation")]

    ours = run(module.load("any", None, sparse_label=sparse_label)[1])
    gluons = run(gluon.loss.SoftmaxCrossEntropyLoss())
    assert_within(ours[0], gluons[0], 1e-5)
    np.testing.assert_allclose(ours[1], gluons[1], atol=1e-5)


def test_class_indices_are_refused_by_the_loss_for_probabilities():
    sym.SoftmaxOutput(sym.FullyConnected(sym.var("data"), num_hidden=3)).save("any-symbol.json")
    loss = module.load("any", None, sparse_label=False)[1]
    with pytest.raises(ValueError, match="not probabilities of 3 classes"):
        loss(nd.ones((4, 3)), nd.ones(4))


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize("by_transform", [False, True])
def test_soft_labels_for_a_head_that_ignores_some_are_refused_with_the_remedy(
    by_transform, has_trained
):
    scores = sym.FullyConnected(sym.var("data"), num_hidden=3)
    sym.SoftmaxOutput(scores, use_ignore=True, ignore_label=-1).save("any-symbol.json")
    net, loss = module.load("any", None)
    est = build(net=net, loss=loss)
    x, y = nd.ones((4, 2)), nd.array([0, 1, -1, 2])
    if has_trained:
        est.fit(estimator.Batches([(x, y)]), epochs=4)
    if by_transform:
        est.batch_processor = estimator.BatchProcessor(
            train_transform=lambda batch: (batch[0], batch[1].one_hot(3))
        )
    with pytest.raises(ValueError, match=r"shape \(4, 3\).*class indices.*sparse_label=False"):
        est.fit(estimator.Batches([(x, y if by_transform else y.one_hot(3))]), epochs=1)


def test_class_indices_are_refused_by_a_module_loss_for_probabilities():
    sym.SoftmaxOutput(sym.var("data") * sym.var("w", shape=(4, 3))).save("any-symbol.json")
    net, loss = module.load("any", None, sparse_label=False)
    with pytest.raises(ValueError, match="not probabilities.*Leave out"):
        build(net=net, loss=loss).fit(estimator.Batches([(nd.ones((4, 3)), nd.ones(4))]), epochs=1)
