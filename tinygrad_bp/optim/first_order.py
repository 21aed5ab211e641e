"""SGD, Adam, AdamW and RMSprop. Their settings mean what they do in PyTorch, and may change between steps.

In all of them `lr` may be a schedule, and `max_grad_norm` limits the length of all gradients taken together.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.internals.storage import array_of, assign
from .optimizer import GradientOptimizer, Moving, Rates, State
from .schedules import Schedule
from .settings import Rate


class SGD(GradientOptimizer):
    """Gradient descent: each step moves a parameter by `-lr × gradient`.

    >>> w = Value(1.0)
    >>> optimizer = SGD([w], lr=0.1)
    >>> (w * w).backward()
    >>> optimizer.step()
    >>> w.item()
    0.8
    """

    momentum, weight_decay = Rate(optional=True), Rate(optional=True)
    remembers, switches = ("velocity",), ("nesterov",)

    def __init__(
        self,
        params: Iterable[Value],
        lr: float | Schedule = 0.01,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, max_grad_norm)
        self.momentum, self.nesterov, self.weight_decay = momentum, nesterov, weight_decay
        self.rates()
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0, such as momentum=0.9.")

    def needs_state(self, rates: Rates) -> bool:
        return "momentum" in rates

    def update(self, p: Any, g: Any, state: State, rates: Rates, place: int) -> tuple[Any, State]:
        g = g + rates["weight_decay"] * p if "weight_decay" in rates else g
        if "momentum" not in rates:
            return g * -rates["lr"] + p, ()  # In this order NumPy can reuse the temporary for the sum.
        velocity = rates["momentum"] * state[0] + g
        direction = g + rates["momentum"] * velocity if self.nesterov else velocity
        return direction * -rates["lr"] + p, (velocity,)


class Adam(GradientOptimizer):
    """Steps of about `lr` along a running mean of the gradient, whatever the gradient's own size."""

    eps, weight_decay = Rate(), Rate(optional=True)
    beta1, beta2 = Rate("betas[0]", below=1), Rate("betas[1]", below=1)
    remembers = ("mean", "square")

    def __init__(
        self,
        params: Iterable[Value],
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, max_grad_norm)
        self.steps = Value(np.zeros(len(self.params)), requires_grad=False)  # that each parameter has taken
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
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

    def remembered_values(self) -> dict[str, Value]:
        return super().remembered_values() | {"steps": self.steps}

    def rates_for_a_step(self, rates: Rates, moving: Moving) -> Rates:
        moves = {p for p, _, _ in moving}
        mask = np.array([p in moves for p in self.params])
        assign(self.steps, steps := array_of(self.steps) + mask)
        steps = steps if len(moves) == len(mask) else steps[mask]
        beta1, beta2 = rates.pop("beta1"), rates.pop("beta2")
        # The running means start from zero, so after t steps they have filled up to only 1 - betaᵗ.
        filled, root = 1 - _power(beta1, steps), np.sqrt(1 - _power(beta2, steps))
        rates |= {"mean_rate": 1 - beta1, "square_rate": 1 - beta2}
        return rates | {"floors": rates["eps"] * root, "sizes": -rates["lr"] * root / filled}

    def update(self, p: Any, g: Any, state: State, rates: Rates, place: int) -> tuple[Any, State]:
        g = g + rates["weight_decay"] * p if "weight_decay" in rates else g
        mean, square = state
        mean = mean + rates["mean_rate"] * (g - mean)
        square = square + rates["square_rate"] * (g * g - square)
        return mean / (np.sqrt(square) + rates["floors"][place]) * rates["sizes"][place] + p, (mean, square)


class AdamW(Adam):
    """Adam whose weight decay shrinks each parameter directly, instead of being added to its gradient."""

    def __init__(
        self,
        params: Iterable[Value],
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, max_grad_norm=max_grad_norm)

    def rates_for_a_step(self, rates: Rates, moving: Moving) -> Rates:
        kept = 1 - rates["lr"] * rates.pop("weight_decay", 0.0)
        return super().rates_for_a_step(rates, moving) | {"kept": kept}

    def update(self, p: Any, g: Any, state: State, rates: Rates, place: int) -> tuple[Any, State]:
        return super().update(p * rates["kept"], g, state, rates, place)


class RMSprop(GradientOptimizer):
    """Divides each gradient by the root of a running mean of its square or, if `centered`, by its spread."""

    alpha, eps = Rate(below=1), Rate()
    momentum, weight_decay = Rate(optional=True), Rate(optional=True)
    remembers, switches = ("square", "mean", "velocity"), ("centered",)

    def __init__(
        self,
        params: Iterable[Value],
        lr: float | Schedule = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, lr, max_grad_norm)
        self.alpha, self.eps, self.centered = alpha, eps, centered
        self.weight_decay, self.momentum = weight_decay, momentum
        self.rates()

    def rates_for_a_step(self, rates: Rates, moving: Moving) -> Rates:
        return rates | {"mean_rate": 1 - rates["alpha"]}

    def update(self, p: Any, g: Any, state: State, rates: Rates, place: int) -> tuple[Any, State]:
        g = g + rates["weight_decay"] * p if "weight_decay" in rates else g
        square, mean, velocity = state
        variance = square = square + rates["mean_rate"] * (g * g - square)
        if self.centered:
            mean = mean + rates["mean_rate"] * (g - mean)
            variance = np.maximum(square - mean * mean, 0)  # Rounding may take it below zero.
        direction = g / (np.sqrt(variance) + rates["eps"])
        if "momentum" in rates:
            direction = velocity = rates["momentum"] * velocity + direction
        return direction * -rates["lr"] + p, (square, mean, velocity)


def _power(base: Any, exponents: Any) -> Any:
    return np.exp(exponents * np.log(base + 1e-300))  # It compiles to vector code, which ** does not.
