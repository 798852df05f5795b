"""The settings of the optimizers that an executor runs beside a variable."""

import dataclasses
import math
import numbers

from tensorferry._base.errors import InvalidArgument


@dataclasses.dataclass(frozen=True)
class Sgd:
    """Stochastic gradient descent for `Variable.apply_gradient`, as `torch.optim.SGD` takes it."""

    lr: float
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            object.__setattr__(self, name, _check(getattr(self, name), name))
        object.__setattr__(self, "nesterov", bool(self.nesterov))
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise InvalidArgument("nesterov needs a momentum, and no dampening")

    def _settings(self) -> dict[str, object]:
        settings: dict[str, object] = {"kind": "sgd", "lr": self.lr}
        # Each push carries them, so what is zero is left to the executor's defaults.
        if self.momentum:
            settings.update(
                momentum=self.momentum, dampening=self.dampening, nesterov=self.nesterov
            )
        if self.weight_decay:
            settings["weight_decay"] = self.weight_decay
        return settings


@dataclasses.dataclass(frozen=True)
class Adam:
    """Adam for `Variable.apply_gradient`, as `torch.optim.Adam` takes it."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            object.__setattr__(self, name, _check(getattr(self, name), name))
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"betas must be a pair of numbers, not {self.betas!r}")
        object.__setattr__(self, "betas", tuple(_check(beta, "a beta", 1) for beta in self.betas))

    def _settings(self) -> dict[str, object]:
        return {
            "kind": "adam",
            "lr": self.lr,
            "beta1": self.betas[0],
            "beta2": self.betas[1],
            "eps": self.eps,
            "weight_decay": self.weight_decay,
        }


def _check(number: object, name: str, below: float = math.inf) -> float:
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(number).__name__}")
    if not 0 <= float(number) < below:
        raise InvalidArgument(f"{name} must be at least 0 and below {below}, not {number!r}")
    return float(number)
