"""What `also=` names resumes exactly, or the user is told."""

import contextlib
import json

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from estimator import description

from support import (
    Crash,
    CrashAt,
    assert_same_weights,
    build,
    call,
    cpus,
    gpus,
    loader,
    mlp,
    ours,
    seed_all,
    weights,
)

BCE = gluon.loss.SigmoidBinaryCrossEntropyLoss()


class Noise:
    def __init__(self):
        self.level = 1.0

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class Gan(ours.Estimator):
    """The critic steps here. With `listed`, the update handler steps it with the generator."""

    def __init__(self, contexts, listed=False):
        seed_all(0)
        net, self.critic = mlp(outputs=6), mlp(dropout=True, batch_norm=True, outputs=1)
        self.noise, self.listed, self.average = Noise(), listed, mlp(outputs=6)
        for block in (net, self.critic, self.average):
            block.initialize(mx.init.Xavier(), ctx=contexts)
        own, self.critics = (gluon.Trainer(x.collect_params(), "adam") for x in (net, self.critic))
        trainer = [own, self.critics] if listed else own
        super().__init__(net, BCE, mx.metric.Loss(), trainer=trainer, context=contexts, seed=3)

    def fit_batch(self, batch, batch_axis=0):
        reals = gluon.utils.split_and_load(batch[0], self.context)
        ones = [mx.nd.ones(len(x), x.context) for x in reals]
        codes = [mx.nd.random.normal_like(x) * self.noise.level for x in reals]
        self.noise.level *= 0.9
        self.average(codes[0])
        with mx.autograd.record():
            fakes = [self.net(x) for x in codes]
            losses = [BCE(self.critic(x), y) for x, y in zip(fakes, ones)]
        mx.autograd.backward(losses)
        with mx.autograd.record():
            theirs = [
                BCE(self.critic(real), y) + BCE(self.critic(fake.detach()), y * 0)
                for real, fake, y in zip(reals, fakes, ones)
            ]
        mx.autograd.backward(theirs)
        if not self.listed:
            self.critics.step(len(batch[0]))
        for mean, now in zip(*(x.collect_params().values() for x in (self.average, self.net))):
            mean.set_data(0.9 * mean.data(self.context[0]) + 0.1 * now.data(self.context[0]))
        return reals, ones, fakes, losses

    def train(self, folder, *extra, epochs=3):
        also = {name: getattr(self, name) for name in ("critics", "critic", "noise", "average")}
        saver = ours.CheckpointHandler(
            folder, batch_period=3, resume_from_checkpoint=True, also=also
        )
        with contextlib.suppress(Crash):
            self.fit(loader(shuffle=True), None, epochs, [saver, *extra])
        return self


@pytest.mark.parametrize("crash", [4, 7])
@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("contexts", [1, 2])
def test_a_gan_resumes_exactly(tmp_path, contexts, listed, crash):
    whole = Gan(cpus(contexts), listed).train(tmp_path / "whole")
    Gan(cpus(contexts), listed).train(tmp_path, CrashAt(crash))
    resumed = Gan(cpus(contexts), listed).train(tmp_path)
    for name in ("net", "critic", "average"):
        assert_same_weights(getattr(whole, name), getattr(resumed, name))
    assert (resumed.history, resumed.noise.level) == (whole.history, whole.noise.level)
    assert resumed.critics.optimizer.num_update == 12
    manifest = json.loads(next(tmp_path.glob("*.manifest.json")).read_text())
    assert list(manifest["workers"][0]["trainers"]) == ["trainer"]  # none is saved twice


def test_load_checkpoint_loads_what_only_a_listed_trainer_knows_of(tmp_path):
    saved, loaded = Gan(cpus(1), listed=True).train(tmp_path, epochs=1), Gan(cpus(1), listed=True)
    loaded.load_checkpoint(tmp_path)
    assert_same_weights(saved.critic, loaded.critic)


def job(folder, also, *extra, epochs=1, est=None):
    saver = ours.CheckpointHandler(folder, resume_from_checkpoint=True, also=also)
    return (est or build()).fit(loader(), None, epochs, [saver, *extra])


def dense(units=2, **options):
    block = gluon.nn.Dense(units, in_units=3)
    block.initialize(**options)
    return block


def test_a_layer_that_the_run_froze_stays_frozen(tmp_path):
    first, second = dense(), dense()
    job(
        tmp_path,
        {"x": first},
        call("epoch_begin", lambda _: setattr(first.bias, "grad_req", "null")),
    )
    second.weight.lr_mult = 2
    job(tmp_path, {"x": second})
    assert (second.bias.grad_req, second.weight.lr_mult) == ("null", 2)


def test_each_handlers_objects_are_in_every_checkpoint(tmp_path):
    def run(first, second):
        other = ours.CheckpointHandler(tmp_path / "other", also={"b": second})
        job(tmp_path, {"a": first}, other)

    saved, resumed = [dense(), dense()], [dense(), dense()]
    run(*saved)
    run(*resumed)
    for pair in zip(saved, resumed):
        assert_same_weights(*pair)
    with pytest.raises(ValueError, match=r"different objects as also\['b'\]"):
        job(tmp_path / "new", {"b": Noise()}, ours.CheckpointHandler(tmp_path, also={"b": Noise()}))


def test_a_renamed_object_is_missed(tmp_path):
    job(tmp_path, {"old": Noise()})
    with pytest.warns(RuntimeWarning) as caught:
        job(tmp_path, {"new": Noise()})
    first, second = (str(each.message) for each in caught if each.category is RuntimeWarning)
    assert "nothing for also['new']" in first
    assert "has also['old'], and this run has not" in second


@pytest.mark.parametrize(
    ("other", "message"), [(lambda: dense(5), "weight has the shape"), (Noise, "file has a block")]
)
def test_another_object_is_refused_before_anything_changes(tmp_path, other, message):
    job(tmp_path, {"x": dense()})
    est = build()
    est.net(mx.nd.ones((1, 6)))
    before = weights(est)
    with pytest.raises(ValueError, match=message):
        job(tmp_path, {"x": other()}, est=est)
    assert_same_weights(before, est)


def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path):
    odd, est = Noise(), build()
    odd.level = print
    remote = gluon.Trainer(dense().collect_params(), "sgd", kvstore="dist_sync")
    cases = {
        "must be a dict": [dense()],
        "is a list, which cannot be saved": {"x": []},
        "is a type": {"x": Noise},
        "only numbers, strings": {"x": odd},
        "trainer on the parameter server": {"x": remote},
    }
    for message, also in cases.items():
        with pytest.raises(ValueError, match=message):
            job(tmp_path, also, est=est)
    assert est.trainer.optimizer.num_update == 0


def test_a_description_asks_for_the_objects(tmp_path):
    saver = ours.CheckpointHandler(tmp_path, also={"critic": dense()})
    gaps = json.loads(description.describe(build(), saver))["not_described"]
    assert list(gaps) == ["handlers[0].also.critic"]


@pytest.mark.mock
def test_a_block_returns_to_its_gpus(tmp_path):
    saved, resumed = dense(ctx=gpus(4)), dense(ctx=gpus(2))
    saved.weight.set_data(mx.nd.array(np.full((2, 3), 7)))
    job(tmp_path, {"x": saved}, est=build(contexts=gpus(4)))
    job(tmp_path, {"x": resumed}, est=build(contexts=gpus(2)))
    assert [x.context for x in resumed.weight.list_data()] == gpus(2)
    assert (weights(resumed)["weight"] == 7).all()
