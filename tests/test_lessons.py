"""Each lesson runs, and each exercise's check accepts right answers and explains wrong ones."""

import itertools
import json
import re
import sys

import pytest

from tests.test_docs import ROOT, code_and_prose, run_block

LESSONS = {file.stem: file for file in sorted(ROOT.glob("docs/lessons/*.ipynb"))}
NOT_DONE = "Not done yet: replace each ... in {} with your code, and run its cell again.\n"


def code_cells(lesson):
    cells = json.loads(LESSONS[lesson].read_text("utf-8"))["cells"]
    return [cell | {"source": "".join(cell["source"])} for cell in cells if cell["cell_type"] == "code"]


def has_tag(cell, tag):
    return tag in cell["metadata"].get("tags", ())


def function_in(code):
    return re.match(r"def (\w+)", code)[1]


EXERCISES = {
    function_in(cell["source"]): (lesson, cell["source"])
    for lesson in LESSONS
    for cell in code_cells(lesson)
    if has_tag(cell, "exercise")
}
SOLUTIONS = {function_in(code): code for code in code_and_prose(ROOT / "docs/lessons/solutions.md")[0]}

# An exercise, a piece of its solution, what a student might write there, and a piece of the hint.
WRONG = [
    ("slope", " * 2 * x", "", "outer step alone"),
    ("slope", "np.cos(u)", "np.cos(x)", "at its own input"),
    ("slope", "return ", "", "Is a return missing?"),
    ("slope", "np.cos", "cos", "NameError: name 'cos' is not defined\n    return cos(u) * 2 * x"),
    ("slope", "x**2", "...**2", "Not done yet"),
    ("slope", "np.cos", "np.sin", "The check's input was:\n    x = 1.3\n"),
    ("slope", "np.cos(u) * 2 * x", "(np.sin((x + 1e-4) ** 2) - np.sin(u)) / 1e-4", "Did you nudge"),
    ("slope", "np.cos(u) * 2 * x", "(np.sin((x + 1e-6) ** 2) - np.sin((x - 1e-6) ** 2)) / 2e-6", "nudge"),
    ("slope", "* x", "* np.array([x, x])", "is an array of shape (2,), but should be a single number"),
    ("two_paths", "grad_a, grad_b", "grad_b, grad_a", "swapped"),
    ("two_paths", "e + grad_h", "grad_h", "also used in the last step"),
    ("two_paths", "grad_a, grad_b", "grad_a", "Return two things"),
    (
        "line_gradients",
        "np.sum(grad_prediction)",
        "len(x) * sum(grad_prediction)",
        "b is too large by a factor of 4",
    ),
    ("line_gradients", "2 * ", "", "too small by a factor of 2"),
    ("line_gradients", "len(x)", "4", "but should be"),
    ("line_gradients", "np.sum", "", "has a number for each point"),
    ("softplus_backward", "grad * ", "", "gradient that arrives"),
    ("forward", "W @ x", "x @ W", "transposed"),
    ("forward", "bp.sigmoid(v", "(v", "output neuron needs its sigmoid"),
    ("forward", "v @ a", "v * a", "Is a sum missing?"),
    ("forward", "W @ x", "W * x", "Is a sum missing?"),
    ("forward", "+ b", "- b", "biases, so add them"),
    ("forward", "+ ", "- ", "biases, so add them"),
    ("deltas", "2 * (y - t)", "(t - y)", "the textbook's delta"),
    ("deltas", "delta * v", "-delta / 2 * v", "the textbook's deltas"),
    ("deltas", "(y - t)", "(t - y)", "wrong sign"),
    ("deltas", " * a * (1 - a)", "", "That is the gradient of a"),
    ("momentum_step", "lr * velocity", "lr * grad", "along the velocity"),
    ("momentum_step", "+ grad", "+ (1 - momentum) * grad", "added whole"),
    ("safe_softmax", " - scores.max(axis=1, keepdims=True)", "", "overflows"),
    ("safe_softmax", "max(axis=1, keepdims=True)", "max()", "Shift each row"),
    ("safe_softmax", "sum(axis=1", "sum(axis=0", "wrong axis"),
    ("safe_softmax", "sum(axis=1, keepdims=True)", "sum(axis=1)", "keepdims"),
    ("safe_softmax", ", keepdims=True", "", "keepdims"),
    ("safe_softmax", "max(axis=1, keepdims=True)", "max(axis=1)", "keepdims"),
    ("safe_softmax", "max(axis=1", "max(axis=0", "not each column"),
    ("standardise", "train.", "new.", "own mean and spread"),
    ("standardise", "axis=0", "", "Each column"),
    ("starting_weights", "2 /", "1 /", "ReLU takes away"),
    ("starting_weights", "np.sqrt", "", "square root"),
    ("starting_weights", "/ inputs", "/ outputs", "How many terms"),
    ("train_step", "optimizer.zero_grad()", "", "still in .grad"),
    ("train_step", "loss.backward()", "", "did not move"),
    ("train_step", "nn.mse_loss(model(x), y)", "((model(x[:, None]) - y) ** 2).mean()", "broadcast"),
    ("slide", "@ kernel", "@ kernel[::-1]", "flipped"),
    ("slide", " + 1", "", "last window"),
    ("convolve", "* kernel", "* kernel[::-1, ::-1]", "flipped"),
    ("convolve", "* kernel", "@ kernel", "not with @"),
    ("kernel_gradient", "grad[i, j] * ", "", "Weigh each window"),
    ("max_pool", ".max", ".mean", "mean of each block"),
    ("max_pool", "2, width // 2, 2).max(axis=(1, 3))", "width // 2, 4).max(2)", "not squares"),
    ("rnn_states", "U @ h", "h @ U", "U is transposed"),
    ("rnn_states", "np.array(states)", "h", "That is the last state"),
    ("rnn_states", "np.zeros(len(b))", "0", "a vector of zeros"),
    ("gradient_through_time", "np.prod", "np.sum", "slopes multiply"),
    ("gradient_through_time", " * u)", ") * u", "every step"),
    ("lstm_step", "np.tanh(new_c)", "np.tanh(c)", "not the old one"),
    ("lstm_step", "bp.sigmoid", "", "gates need their sigmoids"),
    ("attention_weights", "axis=1", "axis=0", "wrong axis"),
    ("attention_weights", "K.shape[1]", "len(K)", "not the number of keys"),
    ("attention_weights", " / np.sqrt(K.shape[1]), axis=1)", ") / np.sqrt(K.shape[1])", "not after it"),
    ("self_attention", "K.shape[1]", "x.shape[1]", "length of one key"),
    ("self_attention", "K.shape[1]", "V.shape[1]", "length of one key"),
    ("self_attention", "@ V", "@ x", "should mix the values"),
    ("self_attention", " / np.sqrt(K.shape[1])", "", "not scaled"),
    ("causal_weights", "-np.inf", "0", "hides nothing"),
    ("causal_weights", " > ", " < ", "hidden the past"),
    ("causal_weights", " > ", " >= ", "may look at itself"),
    ("causal_weights", "np.where(is_later, -np.inf, scores)", "scores - is_later * np.inf", "0 times inf"),
    ("causal_weights", "-np.inf", "np.inf", "plus infinity"),
    ("causal_weights", "(is_later,", "(np.tril(scores) == 0,", "happens to be 0"),
]
# The same, for answers that differ from the solution and are right.
ALSO_RIGHT = [
    ("slope", "np.cos(u) * 2 * x", "x * (np.sin(u + np.pi / 2) + np.cos(-u))"),
    ("two_paths", "grad_a, grad_b", "[grad_a, grad_b]"),
    (
        "softplus_backward",
        "grad * np.exp(x) / (1 + np.exp(x))",
        "[g * bp.sigmoid(u) for g, u in zip(grad, x)]",
    ),
    ("forward", "bp.sigmoid(v @ a + c)", "Value([v @ a + c]).sigmoid()"),
    ("momentum_step", "velocity = momentum * velocity + grad", "velocity *= momentum; velocity += grad"),
    ("standardise", "std(axis=0)", "std(axis=0, ddof=1)"),
    ("standardise", "train.std(axis=0)", "np.sqrt(train.var(axis=0) + 1e-5)"),
    ("starting_weights", "normal(0, np.sqrt(2 / inputs)", "uniform(-(s := np.sqrt(6 / inputs)), s"),
    ("train_step", "return loss", "optimizer.zero_grad(); return loss.item()"),
    ("train_step", "nn.mse_loss(model(x), y)", "((model(x[:, None]).ravel() - y) ** 2).mean()"),
    ("train_step", "nn.mse_loss(model(x), y)", "((model(x[:, None]) - y[:, None]) ** 2).mean()"),
    ("train_step", "nn.mse_loss(model(x), y)", "((model(x).ravel() - y) ** 2).mean()"),
    ("slide", "np.array", "list"),
    ("rnn_states", "np.array(states)", "[list(h) for h in states]"),
    ("causal_weights", "-np.inf", "-1e9"),
]
# The networks that a lesson holds up as sound, once it has run: a model, and its loss.
HEALTHY = {
    "1-chain-rule": {"None": "neuron_loss()"},
    "2-textbook-networks": {"model": "nn.sse_loss(model(X), Y)", "curve": "nn.sse_loss(curve(x), y)"},
    "3-why-training-fails": {"relus": "nn.mse_loss(relus(x), y)"},
    "4-convolution": {"convnet": "nn.cross_entropy(convnet(X), Y)"},
    "5-sequences": {"model": "nn.mse_loss(model(X[:50]), X[:50, 0])"},
    "6-attention": {"model": "nn.cross_entropy(model(X[:50]), X[:50, ::-1])"},
}
# What the prose says of the results.
CLAIMS = {
    "1-chain-rule": "loss.item() < 1e-4",
    "2-textbook-networks": "score().startswith('15 of 15 correct') "
    "and [run.stop_reason for run in runs.values()] == ['epochs', 'goal', 'goal']",
    "3-why-training-fails": "history.final_loss < 0.01 and not findings and [bool(bp.diagnose("
    "nn.mse_loss((fresh := nn.MLP([1, 8, 1], rng=0))(x), y), fresh, optim.SGD(fresh.parameters(), lr)"
    ")) for lr in (0.0001, 0.001, 1.0)] == [True, False, True]",
    "4-convolution": "unseen > 0.95 and np.mean(dense(X_test).data.argmax(1) == Y_test) < 0.65",
    "5-sequences": "history.final_loss < 0.1 and nn.mse_loss(models['RNN'](X), X[:, 0]).item() > 0.8",
    "6-attention": "list(after.data[0].argmax(1)) == [5, 4, 3, 2, 1, 0]",
}
# A piece of a cell, what a student is told to put there before running it again, and what then holds.
TO_TRY = {
    "1-chain-rule": ("w1.grad = w2.grad = b.grad = None", "", "round(loss.item(), 6) == 0.01"),
    "2-textbook-networks": (
        "optimizer, nn.sse_loss, 10_000, batch_size=1, shuffle=False, min_change=1e-4",
        "loss=nn.sse_loss, goal=0.1",
        "history.stop_reason == 'goal' and history.loss[0] > 1",  # It starts untrained again.
    ),
    "5-sequences": (
        "length = 50",
        "length = 5",
        "nn.mse_loss(models['RNN'](X[:, :5]), X[:, 0]).item() < 0.1",
    ),
}


@pytest.fixture
def namespace():
    yield {"__name__": "__main__"}
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")


@pytest.fixture
def run(namespace, tmp_path, capsys):
    """Runs a cell, and returns what it printed."""
    numbers = itertools.count(1)

    def run(source):
        run_block(source, tmp_path / f"cell_{next(numbers)}.py", namespace)
        return capsys.readouterr().out

    return run


def with_answer(exercise, answer):
    """The exercise's cell, with `answer` in place of its unfinished function."""
    unfinished, _, check = EXERCISES[exercise][1].rpartition("\n\n")
    assert answer.splitlines()[0] == unfinished.splitlines()[0]
    return f"{answer}\n{check}"


def verdict(run, exercise, old, new):
    """What the check says of the solution, with `new` in place of `old`."""
    imports, checks = code_cells(EXERCISES[exercise][0])[:2]
    signature, body = SOLUTIONS[exercise].split("\n", 1)
    assert old in body
    run(imports["source"])
    run(checks["source"])
    return run(with_answer(exercise, f"{signature}\n{body.replace(old, new)}"))


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_runs_unsolved_and_then_accepts_its_solutions(lesson, run, namespace):
    for cell in code_cells(lesson):
        printed = run(cell["source"])
        if has_tag(cell, "exercise"):
            assert printed == NOT_DONE.format(function_in(cell["source"]))
        assert (printed == "The checks are ready.\n") == has_tag(cell, "checks")
    assert eval(CLAIMS[lesson], namespace)
    for model, loss in HEALTHY[lesson].items():
        assert not eval(f"bp.diagnose({loss}, {model})", namespace)
    for exercise, (its_lesson, _) in EXERCISES.items():
        if its_lesson == lesson:
            assert run(with_answer(exercise, SOLUTIONS[exercise])) == "Correct.\n"
    if lesson in TO_TRY:
        old, new, claim = TO_TRY[lesson]
        (source,) = [cell["source"] for cell in code_cells(lesson) if old in cell["source"]]
        run(source.replace(old, new))
        assert eval(claim, namespace)


@pytest.mark.parametrize(("exercise", "old", "new", "hint"), WRONG)
def test_a_wrong_answer_gets_the_hint_that_fits(exercise, old, new, hint, run):
    assert hint in verdict(run, exercise, old, new)


@pytest.mark.parametrize(("exercise", "old", "new"), ALSO_RIGHT)
def test_a_right_answer_in_another_form_passes(exercise, old, new, run):
    assert verdict(run, exercise, old, new) == "Correct.\n"


def test_an_answer_that_calls_an_unfinished_exercise_is_told_which(run):
    for cell in code_cells("4-convolution")[:2]:
        run(cell["source"])
    run(EXERCISES["convolve"][1])
    answer = "def kernel_gradient(image, grad):\n    return convolve(image, grad)\n"
    assert run(with_answer("kernel_gradient", answer)) == NOT_DONE.format("convolve")


def test_a_state_that_starts_as_a_number_is_noticed_through_np_dot_too(run):
    for cell in code_cells("5-sequences")[:2]:
        run(cell["source"])
    answer = SOLUTIONS["rnn_states"].replace("np.zeros(len(b))", "0").replace("U @ h", "np.dot(U, h)")
    assert "a vector of zeros" in run(with_answer("rnn_states", answer))


def test_every_exercise_has_a_solution_and_a_wrong_answer():
    assert list(EXERCISES) == list(SOLUTIONS) == list(dict.fromkeys(exercise for exercise, *_ in WRONG))


def test_the_lessons_share_one_copy_of_the_checking_code():
    """Each holds its own, so that it works as a single file."""
    cells = [cell for lesson in LESSONS for cell in code_cells(lesson) if has_tag(cell, "checks")]
    shared = {re.match(r".*?def _compare.*?\n\n\n", cell["source"], re.DOTALL)[0] for cell in cells}
    assert len(cells) == len(LESSONS) and len(shared) == 1


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_ships_with_the_outputs_of_one_clean_run(lesson):
    cells, text = code_cells(lesson), LESSONS[lesson].read_text("utf-8")
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not any(output["output_type"] == "error" or output.get("name") == "stderr" for output in outputs)
    assert re.search(r"image/(png|svg)", json.dumps(outputs))
    assert len(text) < 250_000
    assert not re.search(r"[/\\]\w+\.py\b", json.dumps(outputs))  # no machine's paths


def test_the_shipped_outputs_include_drawings_plots_the_page_and_equations():
    outputs = [output for lesson in LESSONS for cell in code_cells(lesson) for output in cell["outputs"]]
    kinds = {kind for output in outputs for kind in output.get("data", ())}
    assert {"image/png", "text/html", "text/latex"} <= kinds
    pages = "".join("".join(output.get("data", {}).get("text/html", "")) for output in outputs)
    assert '<img src="data:image/svg+xml' in pages and "<iframe" in pages
