import torch

from totalvi.train._soap import Soap


def minimize(optimizer_type, **group):
    """Return the loss after 100 steps on a regression with strongly correlated inputs."""
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(12, 12, generator=generator)).Q
    inputs = (torch.randn(200, 12, generator=generator) * torch.logspace(0, -1.5, 12)) @ rotation
    inputs[:, 0] = 0
    targets = inputs @ torch.randn(12, 300, generator=generator)
    weights = torch.zeros(300, 12, requires_grad=True)
    optimizer = optimizer_type([{"params": [weights], **group}], betas=(0.85, 0.95), eps=1e-6)
    for step in range(100):
        optimizer.param_groups[0]["lr"] = 0.3 * (1 - step / 100)
        optimizer.zero_grad()
        loss = (inputs @ weights.T - targets).square().sum() / 200
        loss.backward()
        optimizer.step()
    return loss.item(), weights.detach()


def test_rotation_speeds_up_an_ill_conditioned_problem_and_keeps_unused_weights():
    loss, weights = minimize(Soap, rotated_decay=0)
    assert loss < 0.5 * minimize(torch.optim.Adam)[0]
    assert weights[:, 0].abs().max() < 0.05


def test_group_without_rotation_is_adam():
    assert torch.equal(minimize(Soap)[1], minimize(torch.optim.Adam)[1])
