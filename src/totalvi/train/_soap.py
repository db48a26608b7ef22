"""SOAP: Adam in the eigenbasis of each matrix's gradient covariance (Vyas et al., 2024)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MAX_ROTATED_SIZE = 256
_REFRESH_INTERVAL, _COVARIANCE_INTERVAL = 16, 2
_COVARIANCE_DECAY = 0.95


def _rotate(matrix: Tensor, state: dict[str, Any], *, inverse: bool = False) -> Tensor:
    """Return `matrix` in the eigenbases of `state`, or with `inverse` back from them."""
    if (left := state.get("basis0")) is not None:
        matrix = (left if inverse else left.T) @ matrix
    if (right := state.get("basis1")) is not None:
        matrix = matrix @ (right.T if inverse else right)
    return matrix


def _update_covariances(gradient: Tensor, state: dict[str, Any]) -> None:
    for axis, rows in enumerate((gradient, gradient.T)):
        if len(rows) <= _MAX_ROTATED_SIZE:
            if f"covariance{axis}" not in state:
                state[f"covariance{axis}"] = rows.new_zeros(len(rows), len(rows))
                state[f"basis{axis}"] = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
            state[f"covariance{axis}"].addmm_(rows, rows.T, beta=_COVARIANCE_DECAY)


def _refresh_bases(state: dict[str, Any]) -> None:
    """Take one step of orthogonal iteration, and move Adam's moments to the new bases."""
    for axis in range(2):
        if (basis := state.get(f"basis{axis}")) is None:
            continue
        covariance = state[f"covariance{axis}"]
        product = covariance @ basis
        order = (basis * product).sum(0).argsort(descending=True)
        # The shift keeps the basis where the gradient is always zero.
        product.add_(basis * (1e-6 * covariance.trace() + 1e-20))
        product = product[:, order]
        # MPS has no QR decomposition.
        new_basis = torch.linalg.qr(product.cpu() if product.is_mps else product).Q.to(basis)
        change = basis.T @ new_basis
        for name, factor in (("exp_avg", change), ("exp_avg_sq", change.square())):
            state[name].copy_(state[name] @ factor if axis else factor.T @ state[name])
        basis.copy_(new_basis)


class Soap(torch.optim.Adam):
    """Adam, which rotates the matrices of each group that has the key ``rotated_decay``.

    Correlated inputs make a layer's loss ill-conditioned, which Adam's elementwise scaling cannot
    correct. An axis longer than `_MAX_ROTATED_SIZE`, such as the genes, is not rotated.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Evaluate `closure`, and update the parameters and the bases."""
        loss = None if closure is None else closure()
        self.update_parameters()
        self.update_bases()
        return loss

    @torch.no_grad()
    def update_parameters(self) -> None:
        """Apply the gradients."""
        originals = {}
        for group in self.param_groups:
            for weights in group["params"] if "rotated_decay" in group else ():
                if weights.grad is not None and self.state.get(weights) and weights.numel():
                    originals[weights] = self._rotate_gradient(weights, group)
        super().step()
        for weights, original in originals.items():
            update = _rotate(weights, self.state[weights], inverse=True)
            torch.add(original, update, out=weights)

    @torch.no_grad()
    def update_bases(self) -> None:
        """Count a step, and refresh the bases if they are due."""
        for state in self.state.values():
            if (step := state.get("rotated_steps")) is not None:
                state["rotated_steps"] += 1
                if step % _REFRESH_INTERVAL == 0 or step in (2, 4, 8):
                    _refresh_bases(state)

    def _rotate_gradient(self, weights: Tensor, group: dict[str, Any]) -> Tensor:
        """Set `weights` to zero, so that Adam leaves its update there. Return their values."""
        state, gradient, decay = self.state[weights], weights.grad, group["rotated_decay"]
        assert gradient is not None
        if not group["decoupled_weight_decay"]:
            gradient.add_(weights, alpha=decay)
            decay = 0
        if state.setdefault("rotated_steps", 0) % _COVARIANCE_INTERVAL == 0:
            _update_covariances(gradient, state)
        weights.grad = _rotate(gradient, state)
        original = weights * (1 - group["lr"] * decay)
        weights.zero_()
        return original
