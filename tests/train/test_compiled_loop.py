"""The compiled loop must be the eager loop, only faster."""

import copy
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tinygrad_bp as bp
from tinygrad_bp import Value, nn, optim
from tinygrad_bp.compiler import machine
from tinygrad_bp.train.loops.compiled import CompileOnce

pytest.importorskip("llvmlite")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(53, 3))
Y = np.sin(X @ RNG.normal(size=(3, 2))) + RNG.normal(size=(53, 2)) / 3
LABELS = RNG.integers(2, size=53)


def sgd(params):
    return optim.SGD(params, lr=0.05)


def assert_both_loops_agree(model, x=X, y=Y, optimizer=sgd, rtol=1e-9, **options):
    outcomes = []
    for compile in (False, True):
        twin = copy.deepcopy(model)
        opt = optimizer(twin.parameters())
        history = bp.fit(twin, x, y, opt, compile=compile, **{"epochs": 8, "rng": 1} | options)
        assert history.compiled == compile
        state = [part.data for p in opt.params for part in opt.state_values(p)]
        outcomes.append((history, [*twin.state_dict().values(), *state]))
    (eager, eager_numbers), (compiled, compiled_numbers) = outcomes
    assert (compiled.stop_reason, compiled.best_epoch) == (eager.stop_reason, eager.best_epoch)
    for field in ("loss", "val_loss", "final_loss"):
        np.testing.assert_allclose(getattr(compiled, field), getattr(eager, field), rtol)
    for ours, theirs in zip(compiled_numbers, eager_numbers, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol, rtol / 10, strict=True)
    return compiled


@pytest.mark.parametrize("batch_size", [1, 16, None])
@pytest.mark.parametrize(
    "optimizer",
    [
        sgd,
        lambda params: optim.SGD(params, 0.02, 0.9, nesterov=True, weight_decay=0.01),
        lambda params: optim.Adam(params, 0.01, weight_decay=0.01),
    ],
    ids=["sgd", "nesterov", "adam"],
)
def test_optimisers_and_batch_sizes(optimizer, batch_size):
    assert_both_loops_agree(nn.MLP([3, 11, 2]), optimizer=optimizer, batch_size=batch_size)


@pytest.mark.parametrize("loss", nn.losses.LOSSES)
def test_losses_with_row_weights(loss):
    y = {nn.cross_entropy: LABELS, nn.binary_cross_entropy_with_logits: Y > 0}.get(loss, Y)
    weights = np.arange(53) % 4 / 4
    assert_both_loops_agree(nn.MLP([3, 6, 2], "relu"), y=y, loss=loss, batch_size=13, sample_weight=weights)


def test_float32_stays_float32():
    model = nn.MLP([3, 20, 2], "sigmoid").astype(np.float32)
    assert_both_loops_agree(
        model, y=LABELS, loss=nn.cross_entropy, optimizer=optim.Adam, batch_size=10, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"goal": 0.2}, "goal"),
        ({"min_change": 1e-3}, "settled"),
        ({"validation": 0.3, "patience": 15, "batch_size": 4}, "validation"),
    ],
)
def test_it_stops_on_the_same_epoch(options, reason):
    assert assert_both_loops_agree(nn.MLP([3, 9, 2]), epochs=5000, **options).stop_reason == reason


def test_an_epoch_too_long_for_one_call_is_run_in_slices():
    x, y = np.tile(X, (400, 1)), np.tile(Y, (400, 1))
    model, optimizer = nn.MLP([3, 150, 150, 2]), lambda params: optim.SGD(params, 1e-3)
    assert_both_loops_agree(model, x, y, optimizer, epochs=1, batch_size=101)


def test_tables_too_long_for_the_compiled_code_are_measured_between_epochs():
    x, y = np.tile(X, (400, 1)), np.tile(LABELS, 400)
    options = {"loss": nn.cross_entropy, "batch_size": 500, "goal": 0, "validation": (x, y), "epochs": 3}
    assert len(set(assert_both_loops_agree(nn.Linear(3, 2), x, y, **options).val_loss)) == 3


def test_frozen_shared_and_unused_parameters():
    twice = nn.Linear(3, 3)
    model = nn.Sequential(nn.Rescale([1, 2, 3], [2, 1, 0.5]), twice, nn.Tanh(), twice, nn.Linear(3, 2))
    model[4].bias.requires_grad = False
    model.spare = Value([1.0, 2.0])
    assert_both_loops_agree(model, optimizer=lambda p: optim.SGD(p, 0.01, weight_decay=0.1), batch_size=8)


class Homemade(nn.Module):
    def __init__(self):
        self.table = Value(RNG.normal(size=(2, 3)))
        self.layer, self.gain = nn.Linear(6, 2), Value(0.1)

    def forward(self, x):
        embedded = self.table[(x[:, 0] > 0).astype(int)]
        rooted = np.where(embedded + x > 0, np.sqrt(embedded + x), 0)  # needs the zero-gradient convention
        return self.layer(np.concatenate([rooted, x - x.mean(0)], axis=1)) * np.exp(self.gain)


def test_a_users_module_and_loss_compile_unchanged():
    def surprise(logits, labels):
        return -logits.log_softmax()[np.arange(len(labels)), labels].mean()

    assert_both_loops_agree(Homemade(), y=LABELS, loss=surprise, batch_size=20, rtol=1e-7)


def test_a_loss_may_hold_a_derivative_of_the_network():
    class WithSlope(nn.Module):
        def __init__(self):
            self.net = nn.MLP([3, 5, 2])

        def forward(self, x):
            return self.net(x) + bp.grad(lambda x: self.net(x).sum())(x)[:, :2]

    assert_both_loops_agree(WithSlope())


def test_rows_may_be_tables_themselves():
    model = nn.MLP([3, 4, 2])
    assert_both_loops_agree(model, X[:48].reshape(12, 4, 3), Y[:48].reshape(12, 4, 2), batch_size=5)


def test_a_callback_may_change_rates_and_switch_on_momentum():
    def with_schedule(params):
        with_schedule.optimizer = sgd(params)
        return with_schedule.optimizer

    def schedule(history):
        with_schedule.optimizer.lr *= 0.9
        with_schedule.optimizer.momentum = 0.5 * (history.epochs > 3)

    assert_both_loops_agree(nn.MLP([3, 4, 2]), optimizer=with_schedule, callback=schedule)


def test_a_callback_may_convert_the_model():
    model = nn.MLP([3, 4, 2])

    def convert(history):
        model.astype(np.float32)

    history = bp.fit(model, X, Y, sgd(model.parameters()), epochs=3, compile=True, callback=convert)
    first, last = float(history.loss[0]), float(history.loss[-1])
    assert last == float(np.float32(last)) and first != float(np.float32(first))


def test_models_of_one_structure_share_their_code():
    def train(lr, rows):
        model = nn.MLP([3, 7, 2])
        bp.fit(
            model, X[:rows], Y[:rows], optim.SGD(model.parameters(), lr), epochs=1, batch_size=4, compile=True
        )
        return machine.compiled.cache_info().misses

    assert train(0.01, 40) == train(0.02, 48)


def test_compile_true_names_what_it_cannot_trace_and_moves_nothing():
    model = nn.Sequential(nn.Linear(3, 2), lambda h: h if h.sum() > 0 else -h)
    before = model.state_dict()
    with pytest.raises(bp.TraceError, match="`if`"):
        bp.fit(model, X, Y, sgd(model.parameters()), compile=True)
    np.testing.assert_equal(model.state_dict(), before)


@pytest.mark.parametrize(
    ("model", "options", "compiled", "why"),
    [
        (nn.Linear(3, 2), {"epochs": 10_000}, True, "long enough"),
        (nn.Linear(3, 2), {"epochs": 10}, False, "too short"),
        (Homemade(), {"epochs": 10_000}, True, "long enough"),
        (nn.Linear(3, 2), {"epochs": 10_000, "loss": lambda p, t: nn.mse_loss(p, t)}, True, "long enough"),
    ],
)
def test_auto_says_which_loop_ran_and_why(model, options, compiled, why):
    history = bp.fit(
        model, X, Y, sgd(model.parameters()), callback=lambda history: history.epochs == 2, **options
    )
    assert history.compiled == compiled
    assert why in history.compile_reason


@pytest.mark.parametrize("options", [{"min_change": 1e-4}, {"validation": 0.3, "patience": 500}])
def test_auto_stays_compiled_when_it_goes_back_to_an_earlier_epoch(options):
    model = nn.MLP([3, 9, 2])
    history = bp.fit(model, X, Y, sgd(model.parameters()), epochs=10**6, **options)
    assert history.compiled and history.epochs < 10**6


def test_without_llvmlite_auto_trains_eagerly(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    model = nn.Linear(1, 1)
    history = bp.fit(model, [0, 1], [1, 3], optim.SGD(model.parameters(), 0.3), epochs=10**6, goal=1e-6)
    assert (history.stop_reason, history.compiled) == ("goal", False)
    assert "[fast]" in history.compile_reason


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_an_endless_compiled_run():
    script = """
import signal, numpy as np, tinygrad_bp as bp
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts by ignoring it.
model, x = bp.nn.MLP([256, 256, 1]), np.random.default_rng(0).normal(size=(2048, 256))
sgd = bp.optim.SGD(model.parameters(), 1e-4)
bp.fit(model, x, x[:, 0], sgd, epochs=1, batch_size=256, compile=True)
try:
    print("ready", flush=True)
    bp.fit(model, x, x[:, 0], sgd, epochs=10**9, batch_size=256, compile=True)
except KeyboardInterrupt:
    print("stopped", np.isfinite(model(x).data).all())
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[0] == "stopped True\n"
        finally:
            process.kill()


def test_a_callback_may_change_what_the_loss_closes_over():
    settings = {}

    def loss(prediction, target):
        return nn.mse_loss(prediction, target) + settings["weight"] * (prediction**2).mean()

    def fresh(params):
        settings["weight"] = 0.0
        return sgd(params)

    def anneal(history):
        settings["weight"] += 0.5

    assert_both_loops_agree(nn.Linear(3, 2), optimizer=fresh, loss=loss, callback=anneal, epochs=3)


def test_a_running_mean_and_a_remembered_activation_are_refused_and_keep_their_numbers():
    class Remembering(nn.Module):
        def __init__(self, keep):
            self.layer, self.mean, self.keep = nn.Linear(3, 2), Value(np.zeros(3), requires_grad=False), keep

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0) if self.keep else self.layer(x)
            return self.layer(x)

    for model in (Remembering(keep=True), Remembering(keep=False)):
        with pytest.raises(bp.TraceError, match="changes `mean`"):
            bp.fit(model, X, Y, sgd(model.layer.parameters()), compile=True)
        assert np.isfinite(model.mean.data).all()
        assert bp.fit(model, X, Y, sgd(model.layer.parameters()), epochs=2).epochs == 2


@pytest.mark.parametrize("rows", [6000, 6003])
@pytest.mark.parametrize("options", [{}, {"goal": 0}, {"validation": 0.1}])
@pytest.mark.parametrize("loss", [nn.cross_entropy, lambda p, t: nn.cross_entropy(p, t)])
def test_auto_takes_over_in_the_middle_of_a_long_first_epoch(rows, options, loss):
    x, outcomes = RNG.normal(size=(rows, 3)), []
    for compile in (False, "auto"):
        model, during = nn.Linear(3, 2, rng=0), []
        options = options | {"epochs": 2, "batch_size": 8, "rng": 0, "compile": compile}
        history = bp.fit(
            model, x, x[:, 0] > 0, sgd(model.parameters()), loss, callback=note(during), **options
        )
        assert during == [bool(compile)] * 2
        outcomes.append([*history.loss, *history.val_loss, *history.accuracy, *model.weight.data.ravel()])
    np.testing.assert_allclose(*outcomes, rtol=1e-9)


def note(compiled):
    return lambda history: compiled.append(history.compiled)


def test_a_nan_in_training_comes_with_its_graph(compile):
    model = nn.Linear(1, 1, init=lambda *_: ([[0.0]], [1.0]))
    with pytest.raises(bp.DivergenceError, match=r"diagnose\(error\.loss\)") as raised:
        bp.fit(model, [0, 0], [0, 0], sgd(model.parameters()), lambda p, _: np.log(p).sum(), compile=compile)
    assert [finding.op for finding in bp.diagnose(raised.value.loss)] == ["log"]
    assert np.isfinite(model.bias.data).all()


def test_a_single_wild_epoch_is_divergence(compile):
    model = nn.MLP([3, 8, 2])
    with pytest.raises(bp.DivergenceError, match="epoch 1"):
        bp.fit(model, X, Y, optim.SGD(model.parameters(), 1000), epochs=1, compile=compile)


def test_fits_that_share_one_trace_each_train_as_they_would_alone():
    def trained(seed, compile):
        rng = np.random.default_rng(seed)
        model, x, y = nn.MLP([3, 4, 2], rng=rng), rng.normal(size=(30, 3)), rng.normal(size=(30, 2))
        options = {"validation": 0.2, "sample_weight": rng.uniform(1, 2 + seed, 30), "rng": seed}
        optimizer = optim.Adam(model.parameters(), 0.05)
        history = bp.fit(model, x, y, optimizer, epochs=9, batch_size=5, compile=compile, **options)
        return np.r_[history.loss, history.val_loss, model(x).data.ravel()]

    once = CompileOnce()
    for seed in range(3):
        np.testing.assert_allclose(trained(seed, once), trained(seed, False), rtol=1e-8)
