"""SGD, Adam, AdamW and RMSprop. Their settings mean what they do in PyTorch, and may change between steps.

In all of them `lr` may be a schedule, and `max_grad_norm` limits the norm of all gradients taken together.

Each `update` is the formula for one parameter `p` with gradient `g`. `h` holds the hyperparameters.
`p - lr·g` is written `g * -lr + p`, since NumPy then reuses the temporary array for the sum.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..autograd import Value
from ..autograd.base.types import Operand
from ..autograd.internals.storage import array_of, assign
from .optimizer import GradientOptimizer, Hyperparameters, ParamGrads, State
from .schedules import Schedule
from .settings import Hyperparameter


class SGD(GradientOptimizer):
    """Gradient descent: each step moves a parameter by `-lr × gradient`.

    >>> w = Value(1.0)
    >>> optimizer = SGD([w], lr=0.1)
    >>> (w * w).backward()
    >>> optimizer.step()
    >>> w.item()
    0.8
    """

    momentum = Hyperparameter(optional=True)
    weight_decay = Hyperparameter(optional=True)
    state_names = ("velocity",)
    flags = ("nesterov",)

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
        self.hyperparameters()  # checks them
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0, such as momentum=0.9.")

    def begin_step(self, h: Hyperparameters, params: ParamGrads) -> bool:
        return "momentum" in h

    def update(
        self, p: Operand, g: Operand, state: State, h: Hyperparameters, i: int
    ) -> tuple[Operand, State]:
        if "weight_decay" in h:
            g = g + h["weight_decay"] * p
        if "momentum" in h:
            velocity = h["momentum"] * state[0] + g
            g = g + h["momentum"] * velocity if self.nesterov else velocity
            state = (velocity,)
        return g * -h["lr"] + p, state


class Adam(GradientOptimizer):
    """Steps of about `lr` along a running mean of the gradient, whatever the gradient's own size."""

    beta1 = Hyperparameter("betas[0]", below=1)
    beta2 = Hyperparameter("betas[1]", below=1)
    eps = Hyperparameter()
    weight_decay = Hyperparameter(optional=True)
    state_names = ("mean", "square")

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
        self.hyperparameters()  # checks them

    @property
    def betas(self) -> tuple[float, float]:
        """The decay rates of the running means of the gradient and of its square."""
        return self.beta1, self.beta2

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        if np.shape(betas) != (2,):
            raise ValueError(f"betas must be two numbers, such as (0.9, 0.999), not {betas!r}.")
        self.beta1, self.beta2 = betas

    def remembered_values(self) -> dict[str, Value]:
        return super().remembered_values() | {"steps": self.steps}

    def completed_state(self, state: Mapping[str, Any], covered: list[Value]) -> dict[str, Any]:
        steps = dict(zip(covered, state.get("steps", ())))
        return super().completed_state(state, covered) | {"steps": [steps.get(p, 0) for p in self.params]}

    def begin_step(self, h: Hyperparameters, params: ParamGrads) -> bool:
        t = self._count_step(params)
        beta1, beta2 = h.pop("beta1"), h.pop("beta2")
        h["1 - beta1"], h["1 - beta2"] = 1 - beta1, 1 - beta2
        # The bias corrections of m and v are folded into lr and eps, which saves two passes over each array.
        correction1, root_correction2 = 1 - _power(beta1, t), np.sqrt(1 - _power(beta2, t))
        h["eps_t"] = h["eps"] * root_correction2
        h["lr_t"] = h["lr"] * root_correction2 / correction1
        return True

    def update(
        self, p: Operand, g: Operand, state: State, h: Hyperparameters, i: int
    ) -> tuple[Operand, State]:
        if "weight_decay" in h:
            g = g + h["weight_decay"] * p
        m, v = state
        m = m + h["1 - beta1"] * (g - m)  # β₁·m + (1 - β₁)·g
        v = v + h["1 - beta2"] * (g * g - v)  # β₂·v + (1 - β₂)·g²
        return m / (np.sqrt(v) + h["eps_t"][i]) * -h["lr_t"][i] + p, (m, v)

    def _count_step(self, params: ParamGrads) -> Operand:
        """Add one to the step count `t` of each of these parameters, and return their counts."""
        updated = {p for p, _, _ in params}
        mask = np.array([p in updated for p in self.params])
        steps = array_of(self.steps) + mask
        assign(self.steps, steps)
        return steps if len(updated) == len(mask) else steps[mask]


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

    def begin_step(self, h: Hyperparameters, params: ParamGrads) -> bool:
        h["1 - lr * decay"] = 1 - h["lr"] * h.pop("weight_decay", 0.0)
        return super().begin_step(h, params)

    def update(
        self, p: Operand, g: Operand, state: State, h: Hyperparameters, i: int
    ) -> tuple[Operand, State]:
        return super().update(p * h["1 - lr * decay"], g, state, h, i)


class RMSprop(GradientOptimizer):
    """Divides each gradient by its running root mean square or, if `centered`, standard deviation."""

    alpha = Hyperparameter(below=1)
    eps = Hyperparameter()
    momentum = Hyperparameter(optional=True)
    weight_decay = Hyperparameter(optional=True)
    state_names = ("square", "mean", "velocity")
    flags = ("centered",)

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
        self.hyperparameters()  # checks them

    def begin_step(self, h: Hyperparameters, params: ParamGrads) -> bool:
        h["1 - alpha"] = 1 - h["alpha"]
        return True

    def update(
        self, p: Operand, g: Operand, state: State, h: Hyperparameters, i: int
    ) -> tuple[Operand, State]:
        if "weight_decay" in h:
            g = g + h["weight_decay"] * p
        square, mean, velocity = state
        variance = square = square + h["1 - alpha"] * (g * g - square)
        if self.centered:
            mean = mean + h["1 - alpha"] * (g - mean)
            variance = np.maximum(square - mean * mean, 0)  # Rounding may take it below zero.
        direction = g / (np.sqrt(variance) + h["eps"])
        if "momentum" in h:
            direction = velocity = h["momentum"] * velocity + direction
        return direction * -h["lr"] + p, (square, mean, velocity)


def _power(base: Operand, exponents: Operand) -> Operand:
    return np.exp(exponents * np.log(base + 1e-300))  # It compiles to vector code, which ** does not.
