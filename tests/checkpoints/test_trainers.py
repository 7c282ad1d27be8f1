"""All of every trainer resumes, or the user is told what is lost or replaced."""

import contextlib
import types

import mxnet as mx
import pytest
from mxnet import gluon

from estimator import handlers

from support import Crash, CrashAt, assert_same_weights, build, call, loader, mlp, ours, stock

# GroupAdaGrad takes only matrices.
OPTIMIZERS = sorted(set(mx.optimizer.Optimizer.opt_registry) - {"test", "groupadagrad"})


def job(folder, *extra, epochs=3, package=ours, **options):
    est = build(package, **options)
    saver = package.CheckpointHandler(str(folder), resume_from_checkpoint=True)
    with contextlib.suppress(Crash):
        est.fit(loader(), None, epochs, [saver, *extra])
    return est


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("where", [{"kvstore": None}, {"update_on_kvstore": False}], ids=str)
def test_each_device_keeps_its_own_state(tmp_path, name, where):
    options = {"optimizer": name, "contexts": 2, "trainer_options": where, "seed": 0}
    job(tmp_path, CrashAt(5), **options)
    assert_same_weights(job(tmp_path / "whole", **options), job(tmp_path, **options))


class Critic(ours.BatchEnd):
    """Trains a net of its own, as the second half of a GAN is trained."""

    def __init__(self):
        self.net = mlp(outputs=1)
        self.net.initialize(mx.init.Constant(0.1))
        self.trainer = gluon.Trainer(self.net.collect_params(), "adam")

    def batch_end(self, est, *args, pred, **kwargs):
        with mx.autograd.record():
            loss = self.net(pred[0].detach()).square()
        loss.backward()
        self.trainer.step(8)


def test_a_handlers_trainer_resumes_with_its_own_net(tmp_path):
    whole, resumed = Critic(), Critic()
    job(tmp_path / "whole", whole)
    job(tmp_path, Critic(), CrashAt(5))
    job(tmp_path, resumed)
    assert_same_weights(whole.net, resumed.net)


def test_a_second_trainer_that_is_gone_is_missed(tmp_path):
    job(tmp_path, Critic(), epochs=1)
    with pytest.warns(RuntimeWarning, match="second trainer, with Adam.*state is lost"):
        job(tmp_path)


def test_compression_is_said_not_to_resume(tmp_path):
    options = {"contexts": 2, "trainer_options": {"compression_params": {"type": "2bit"}}}
    job(tmp_path, epochs=1, **options)
    with pytest.warns(RuntimeWarning, match="residuals of gradient compression"):
        job(tmp_path, **options)


@pytest.mark.parametrize("package", [ours, stock], ids=["ours", "stock"])
@pytest.mark.parametrize(
    "edit", [{"learning_rate": 0.5}, {"wd": 0.1}, {"clip_gradient": 1}], ids=str
)
def test_an_edit_that_the_checkpoint_replaces_is_named(tmp_path, edit, package):
    job(tmp_path, epochs=1, package=package)
    ((key, value),) = edit.items()
    with pytest.warns(RuntimeWarning, match=f"now sets {key}={value}, but the run resumes"):
        est = job(tmp_path, settings=edit)
    assert (est.trainer.learning_rate, est.trainer.optimizer.wd) == (0.1, 0)


def test_an_edited_or_added_scheduler_is_named(tmp_path):
    def scheduled(length):
        return {"lr_scheduler": mx.lr_scheduler.CosineScheduler(length, 0.1)}

    job(tmp_path / "a", epochs=1, settings=scheduled(10))
    with pytest.warns(RuntimeWarning, match="max_update=20"):
        job(tmp_path / "a", settings=scheduled(20))
    job(tmp_path / "b", epochs=1)
    with pytest.warns(RuntimeWarning, match="sets an lr_scheduler"):
        job(tmp_path / "b", settings=scheduled(20))


def test_what_a_handler_has_changed_is_no_edit(tmp_path):
    halving = handlers.ScheduleHandler("learning_rate", lambda epoch: 0.5**epoch)
    est = job(tmp_path, halving, CrashAt(6))
    saver = ours.CheckpointHandler(tmp_path, resume_from_checkpoint=True)
    est.fit(loader(), None, 2, [saver, halving])
    assert_same_weights(job(tmp_path, halving), job(tmp_path / "whole", halving))


def test_a_scheduler_put_in_after_the_save_is_missed(tmp_path):
    def put_in(est):
        est.trainer.optimizer.lr_scheduler = mx.lr_scheduler.FactorScheduler(2, 0.5)

    job(tmp_path, call("epoch_end", put_in, priority=1), epochs=1)
    with pytest.warns(RuntimeWarning, match="put in a FactorScheduler after"):
        job(tmp_path)


def test_a_trainer_that_a_function_names_is_found(tmp_path):
    def run(folder, *extra):
        held = types.SimpleNamespace(critic=Critic())
        job(
            folder,
            handlers.on("batch_end")(lambda est, pred: held.critic.batch_end(est, pred=pred)),
            *extra,
        )
        return held.critic.net

    run(tmp_path, CrashAt(5))
    assert_same_weights(run(tmp_path), run(tmp_path / "whole"))


def test_a_trainer_that_took_no_step_in_the_run_is_not_missed(tmp_path):
    idle = call("epoch_end", lambda est: None)
    idle.critic = Critic()
    idle.critic.batch_end(None, pred=[mx.nd.ones((8, 3))])
    job(tmp_path, idle, epochs=1)
    assert len(job(tmp_path).history["training loss"]) == 3


class Wrapping(mx.lr_scheduler.LRScheduler):
    def __init__(self, length):
        super().__init__(0.1)
        self.inner = mx.lr_scheduler.CosineScheduler(length, 0.1)

    def __call__(self, update):
        return self.inner(update)


def test_an_edit_of_a_wrapped_scheduler_is_named(tmp_path):
    job(tmp_path, epochs=1, settings={"lr_scheduler": Wrapping(4)})
    with pytest.warns(RuntimeWarning, match="max_update=12"):
        job(tmp_path, settings={"lr_scheduler": Wrapping(12)})
