"""SGD and Adam. Their settings mean what they do in PyTorch, and may be changed between steps."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..autograd import Value
from .optimizer import GradientOptimizer, Rate, Rates, State


class SGD(GradientOptimizer):
    """Gradient descent: each step moves a parameter by `-lr × gradient`.

    >>> w = Value(1.0)
    >>> optimizer = SGD([w], lr=0.1)
    >>> (w * w).backward()
    >>> optimizer.step()
    >>> w.item()
    0.8
    """

    lr = Rate("The learning rate lr")
    momentum, weight_decay = Rate(optional=True), Rate(optional=True)
    remembers, switches = ("velocity",), ("nesterov",)

    def __init__(
        self,
        params: Iterable[Value],
        lr: float = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params)
        self.lr, self.momentum, self.nesterov, self.weight_decay = lr, momentum, nesterov, weight_decay
        self.rates()
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0, such as momentum=0.9.")

    def needs_state(self, rates: Rates) -> bool:
        return "momentum" in rates

    def update(self, p: Any, g: Any, state: State, rates: Rates) -> tuple[Any, State]:
        g = g + rates["weight_decay"] * p if "weight_decay" in rates else g
        if "momentum" not in rates:
            return g * -rates["lr"] + p, ()  # In this order NumPy can reuse the temporary for the sum.
        velocity = rates["momentum"] * state[0] + g
        direction = g + rates["momentum"] * velocity if self.nesterov else velocity
        return direction * -rates["lr"] + p, (velocity,)


class Adam(GradientOptimizer):
    """Steps of about `lr` along a running mean of the gradient, whatever the gradient's own size."""

    lr, eps, weight_decay = Rate("The learning rate lr"), Rate(), Rate(optional=True)
    beta1, beta2 = Rate("betas[0]", below=1), Rate("betas[1]", below=1)
    remembers = ("mean", "square", "steps")

    def __init__(
        self,
        params: Iterable[Value],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params)
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self.rates()

    @property
    def betas(self) -> tuple[float, float]:
        """How slowly the running means of the gradient and of its square forget."""
        return self.beta1, self.beta2

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        if np.shape(betas) != (2,):
            raise ValueError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}.")
        self.beta1, self.beta2 = betas

    def rates(self) -> Rates:
        rates = super().rates()
        for name, beta in {"mean": rates.pop("beta1"), "square": rates.pop("beta2")}.items():
            # In float32, 1 - beta would keep only four digits. Powers by way of logarithms compile well.
            rates |= {f"{name}_rate": 1 - beta, f"{name}_log": np.log(beta + 1e-300)}
        return rates

    def initial_state(self, p: Value) -> State:
        return *super().initial_state(p)[:2], p.dtype.type(0)

    def update(self, p: Any, g: Any, state: State, rates: Rates) -> tuple[Any, State]:
        g = g + rates["weight_decay"] * p if "weight_decay" in rates else g
        mean, square, steps = state
        mean = mean + rates["mean_rate"] * (g - mean)
        square = square + rates["square_rate"] * (g * g - square)
        steps = steps + 1
        # The running means start from zero, so after t steps they have filled up to only 1 - betaᵗ.
        mean_filled = 1 - np.exp(steps * rates["mean_log"])
        root = np.sqrt(1 - np.exp(steps * rates["square_log"]))
        step = mean / (np.sqrt(square) + rates["eps"] * root) * (-rates["lr"] * root / mean_filled)
        return step + p, (mean, square, steps)
