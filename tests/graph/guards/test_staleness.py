"""Change something that a compiled function reads: it must give the new answer."""

import subprocess
import sys
import tracemalloc
from types import ModuleType

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_bp as bp

pytest.importorskip("llvmlite")

PRELUDE = """
import array, collections, contextvars, copy, ctypes, dataclasses, enum, functools, operator, os
import threading, types, weakref
import numpy as np, tinygrad_bp as bp, package.module
from package import module
class Box: pass
"""
CLASS = "class C:\n "
MODEL = "m = bp.nn.Linear(1, 1, rng=0)"

# What is set up; what the function multiplies its argument by; the change.
# fmt: off
WAYS = {
    "a global": ("k = 1", "k", "k = 2"),
    "a global of a helper": ("k = 1\ndef g(): return k", "g()", "k = 2"),
    "a global in a comprehension": ("k = 1", "sum(k for _ in 'a')", "k = 2"),
    "a global by text": ("k = 1", "globals()['k']", "k = 2"),
    "a builtin shadowed later": ("", "abs(-1)", "abs = lambda x: 5"),
    "an integer for a float": ("k = 1.0", "1 + isinstance(k, int)", "k = 1"),
    "the sign of zero": ("k = 0.0", "np.copysign(1, k)", "k = -0.0"),
    "a closure": ("def make(k=1): return lambda: k\ng = make()", "g()", "g.__closure__[0].cell_contents = 2"),
    "a default argument": ("def g(k=1): return k", "g()", "g.__defaults__ = (2,)"),
    "a keyword default": ("def g(*, k=1): return k", "g()", "g.__kwdefaults__['k'] = 2"),
    "a function's attribute": ("def g(): return g.k\ng.k = 1", "g()", "g.k = 2"),
    "a function's code": ("def g(): return 1", "g()", "g.__code__ = (lambda: 2).__code__"),
    "a partial": ("g = functools.partial(lambda k: k, k=1)", "g()", "g.keywords['k'] = 2"),
    "a cached function": ("k = 1\ng = functools.cache(lambda: k)", "g()", "k = 2; g.cache_clear()"),
    "a compiled function": ("k = 1\ng = bp.jit(lambda: k * 1.0)", "g()", "k = 2"),
    "a user's op": ("k = 1\nop = bp.Op('op', lambda x: x * k, lambda g, y, x: g)", "op(x)", "k = 2"),
    "a property": (f"k = 1\n{CLASS}p = property(lambda self: k)\nc = C()", "c.p", "k = 2"),
    "a static method": (f"k = 1\n{CLASS}s = staticmethod(lambda: k)", "C.s()", "k = 2"),
    "a class method": (f"k = 1\n{CLASS}s = classmethod(lambda cls: k)", "C.s()", "k = 2"),
    "__init__": (f"k = 1\n{CLASS}def __init__(self): self.k = k", "C().k", "k = 2"),
    "__getitem__": (f"k = 1\n{CLASS}def __getitem__(self, i): return k\nc = C()", "c[0]", "k = 2"),
    "a base class": (f"{CLASS}k = 1\nclass D(C): pass\nd = D()", "d.k", "C.k = 2"),
    "a new class attribute": (f"{CLASS}k = 1\nclass D(C): pass\nd = D()", "d.k", "D.k = 2"),
    "an instance's class": (f"{CLASS}k = 1\nclass D: k = 2\nc = C()", "c.k", "c.__class__ = D"),
    "a slot": (f"{CLASS}__slots__ = 'k'\nc = C(); c.k = 1", "c.k", "c.k = 2"),
    "a bound method's owner": (f"{CLASS}g = lambda s: s.k\nc = C(); c.k = 1; g = c.g", "g()", "c.k = 2"),
    "a deleted attribute": ("b = Box(); b.k = 1", "getattr(b, 'k', 2)", "del b.k"),
    "a namespace": ("n = types.SimpleNamespace(k=1)", "n.k", "n.k = 2"),
    "an enum's member": ("E = enum.Enum('E', 'A B'); e = E.A", "e.value", "e = E.B"),
    "a thread's local": ("t = threading.local(); t.k = 1", "t.k", "t.k = 2"),
    "a weak reference": ("b = Box(); b.k = 1; r = weakref.ref(b)", "r().k", "b.k = 2"),
    "a module": ("", "module.k", "module.k = 2"),
    "a package's module": ("", "package.module.k", "module.k = 2"),
    "a module by text": ("name = 'k'", "getattr(module, name)", "module.k = 2"),
    "an import inside": ("def g():\n from package.module import k\n return k", "g()", "module.k = 2"),
    "the environment": ("", "float(os.environ['GAIN'])", "os.environ['GAIN'] = '2'"),
    "a dict's key": ("d = {'a': 1}", "d.get('a', 2)", "d['b'] = d.pop('a')"),
    "a dict's order": ("d = collections.OrderedDict(a=1, b=2)", "[*d.values()][0]", "d.move_to_end('a')"),
    "a list in a tuple": ("t = ([1],)", "t[0][0]", "t[0][0] = 2"),
    "a move between lists": ("a, b = [1, 1], [1]", "len(a) / len(b)", "b.append(a.pop())"),
    "a deque": ("q = collections.deque([1, 2])", "q[0]", "q.rotate()"),
    "a set": ("s = {1}", "max(s)", "s.add(2)"),
    "a read-only mapping": ("d = {'k': 1}; v = types.MappingProxyType(d)", "v['k']", "d['k'] = 2"),
    "an array": ("a = np.ones(3)", "a[2]", "a[2] = 2"),
    "a large array": ("a = np.ones((99, 99), order='F')", "a[50, 2]", "a[50, 2] = 2"),
    "a strided view": ("a = np.ones((999, 4)); v = a[:, ::2]", "v[9, 1]", "a[9, 2] = 2"),
    "a read-only view": ("a = np.ones(3); v = np.broadcast_to(a, (2, 3))", "v[1, 1]", "a[1] = 2"),
    "an array made writable": ("a = np.ones(3); a.setflags(0)", "a[0]", "a.setflags(1); a[0] = 2"),
    "an array's shape": ("a = np.ones(4)", "len(a)", "a.resize((2, 2), refcheck=False)"),
    "an array of objects": ("a = np.array([[1], None], object)", "a[0][0]", "a[0][0] = 2"),
    "a mask": ("a = np.ma.array([1.0, 2], mask=[0, 0])", "a.sum()", "a[0] = np.ma.masked"),
    "a masked operand": ("a = np.ma.array([1.0])", "np.isnan(bp.Value(1.0) * a)", "a[0] = np.ma.masked"),
    "a UserList": ("s = collections.UserList([1.0])", "np.sum(bp.Value(1.0) * s)", "s[0] = 2"),
    "a bytearray": ("b = bytearray([1])", "b[0]", "b[0] = 2"),
    "an array.array": ("a = array.array('d', [1])", "a[0]", "a[0] = 2"),
    "a C number": ("c = ctypes.c_double(1)", "c.value", "c.value = 2"),
    "a Series": ("s = pandas.Series([1.0, 2.0])", "s.iloc[0]", "s.iloc[0] = 3"),
    "a Series as an operand": ("s = pandas.Series([1.0])", "s", "s.iloc[0] = 3"),
    "a Series as an index": ("s = pandas.Series([0]); v = bp.Value([1, 2])", "v[s]", "s.iloc[0] = 1"),
    "a DataFrame as a model's input": (
        f"{MODEL}; d = pandas.DataFrame({{'a': [1.0]}})", "m(d).sum()", "d['a'] = [2.0]"
    ),
    "a Value's data": ("v = bp.Value([1.0])", "v.data[0]", "v.data[0] = 2"),
    "a Value's gradient": ("v = bp.Value(1.0); v.backward()", "v.grad", "v.backward()"),
    "a first gradient": ("v = bp.Value(1.0)", "2 if v.grad is None else v.grad", "v.backward()"),
    "a frozen parameter": (MODEL, "1 + m.bias.requires_grad", "m.bias.requires_grad = False"),
    "a state_dict": (MODEL, "m.state_dict()['bias'][0]", "m.bias.data += 1"),
    "a copy of a model": (MODEL, "copy.deepcopy(m)([1.0]).sum()", "m.bias.data += 1"),
    "a new parameter": (MODEL, "len(m.parameters())", "m.extra = bp.Value(1.0)"),
    "a patched layer": (MODEL, "m([1.0]).sum()", "m.forward = lambda x: np.ones(1)"),
    "a computed attribute": ("b = Box(); b.k1 = 1", "getattr(b, 'k%d' % len('a'))", "b.k1 = 2"),
    "an attribute getter": ("b = Box(); b.k = 1; g = operator.attrgetter('k')", "g(b)", "b.k = 2"),
    "a dataclass as a dict": (
        "c = dataclasses.make_dataclass('C', 'k')(1)", "sum(dataclasses.asdict(c).values())", "c.k = 2"
    ),
    "a context variable": ("v = contextvars.ContextVar('v', default=1)", "v.get()", "v.set(2)"),
    "a match": ("b = Box(); b.k = 1\ndef g():\n match b:\n  case Box(k=z): return z", "g()", "b.k = 2"),
    "a format": ("b = Box(); b.k = 1", "float('{0.k}'.format(b))", "b.k = 2"),
    "a record": ("t = np.ones(1, [('k', float)]); row = t[0]", "row['k']", "t['k'] = 2"),
    "a logger's level": (
        "import logging; log = logging.getLogger('own'); log.setLevel(20)", "1 + log.isEnabledFor(10)",
        "log.setLevel(5)",
    ),
    "a grouped DataFrame": (
        "d = pandas.DataFrame({'a': [1.0, 2.0], 'b': ['x', 'x']})",
        "d.groupby('b').a.mean()['x'] * d.b.value_counts().iloc[0]",
        "d.loc[0, 'a'] = 5",
    ),
    "getenv": ("", "float(os.getenv('GAIN'))", "os.environ['GAIN'] = '2'"),
    "a model's mode": (MODEL, "1 + m.training", "m.eval()"),
}
# fmt: on


@pytest.mark.parametrize(("setup", "factor", "change"), WAYS.values(), ids=WAYS)
def test_a_change_is_noticed(setup, factor, change, monkeypatch):
    package, module = ModuleType("package"), ModuleType("package.module")
    package.module, module.k = module, 1
    monkeypatch.setitem(sys.modules, "package", package)
    monkeypatch.setitem(sys.modules, "package.module", module)
    monkeypatch.setenv("GAIN", "1")
    space = {"__name__": "script", "pandas": "pandas" in setup and pytest.importorskip("pandas")}
    exec(f"{PRELUDE}\n{setup}\ndef f(x): return x * ({factor})", space)
    compiled, answers = bp.jit(space["f"]), []
    for step in ("", "", change):
        exec(step, space)
        answers.append(bp.Value(compiled(3.0)).data)
        assert_allclose(answers[-1], bp.Value(space["f"](3.0)).data)
    assert answers[1] != answers[2]


def test_a_script_under_the_profiler_is_not_taken_for_a_library(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import tinygrad_bp as bp\nclass Cfg: rate = 1\nf = bp.jit(lambda x: x * Cfg.rate)\n"
        "f(1.0)\nCfg.rate = 5\nprint(f(1.0))"
    )
    command = [sys.executable, "-m", "cProfile", "-o", str(tmp_path / "profile"), str(script)]
    assert subprocess.check_output(command, text=True) == "5.0\n"


def test_what_the_function_does_not_use_may_change_with_no_new_trace(capsys):
    space = {"np": np}
    exec("rng = np.random.default_rng()\ndef f(x):\n print(rng is None)\n return x.sum()", space)
    compiled = bp.jit(space["f"])
    for i in range(3):
        space["sum"] = space["x"] = space["rng"].normal() + i
        compiled(np.ones(2))
    assert capsys.readouterr().out == "False\n"


def test_attributes_that_the_step_does_not_name_are_not_guarded(capsys):
    class Trainer(bp.nn.Module):
        def __init__(self):
            self.layer, self.noise = bp.nn.Linear(2, 1), np.random.randn(2)
            self.x, self.log = np.zeros((1000, 1000)), []

        @bp.jit
        def step(self, x):
            print("traced")
            self.zero_grad()
            self.layer(x).sum().backward()

    trainer = Trainer()
    for i in range(3):
        trainer.step(np.ones(2))
        trainer.x[0], trainer.noise = i, np.random.randn(2)
        trainer.log.append(i)
        trainer.backward = i  # named like a method that the step calls
        setattr(trainer, f"epoch_{i}", i)
    assert capsys.readouterr().out == "traced\n"


def test_code_that_is_installed_beside_numpy_is_guarded_too():
    space = {"__name__": "installed", "k": 1}
    exec(compile("def f(x): return x * k", np.__path__[0] + "_project.py", "exec"), space)
    f = bp.jit(space["f"])
    assert f(1.0) == 1
    space["k"] = 2
    assert f(1.0) == 2


def test_the_guards_hold_after_a_failed_call():
    def step(x, y):
        optimizer.zero_grad()
        bp.nn.cross_entropy(model(x), y).backward()
        optimizer.step()

    step = bp.jit(step)
    model = discarded = bp.nn.Linear(1, 2)
    optimizer, before = bp.optim.SGD(model.parameters()), model.state_dict()
    with pytest.raises(ValueError, match="label 7"):
        step(np.ones((1, 1)), np.array([7]))
    model = bp.nn.Linear(1, 2)
    optimizer = bp.optim.SGD(model.parameters())
    step(np.ones((1, 1)), np.array([1]))
    assert model.bias.grad.any()
    np.testing.assert_equal(discarded.state_dict(), before)


@pytest.mark.parametrize("writable", [True, False])
def test_a_large_array_is_not_copied_at_each_call(writable):
    table = np.ones((4000, 1000))
    table.setflags(write=writable)
    f = bp.jit(lambda x: x * table[7])
    f(1.0)
    tracemalloc.start()
    f(2.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 100
