"""Random problems for GPTQ, and the algorithm as its paper states it."""

import torch

from octavo.methods import hessian as factoring
from octavo.methods import observers
from octavo.scheme import Scheme
from octavo.weight import to_codes

SCHEMES = [Scheme.named("w8a8"), Scheme.named("w8a16", 50), Scheme.named("fp8"), Scheme.named("fp8", 50)]


def problem(n=70, k=300):
    torch.manual_seed(0)
    x = torch.randn(20_000, k) @ (torch.randn(k, k) * torch.logspace(0, -2, k)[:, None]) * torch.rand(k)
    return torch.randn(n, k), x.T @ x, len(x)


def factor(hessian, tokens):
    stats = observers.ActivationStats(hessian[:2], tokens, hessian=hessian)
    return factoring.factor_all([stats], factoring.SHRINKAGE)[0]


def textbook(weight, scales, scheme, hessian, tokens):
    """The paper's algorithm, through the inverse Hessian, one column at a time and in float64."""
    k = len(hessian)
    order = hessian.diagonal().argsort(descending=True)
    h = hessian.double()[order][:, order]
    h.diagonal().add_(0.01 * h.diagonal().mean()).mul_(1.5 + (k / tokens) ** 2)
    inverse = torch.linalg.cholesky(torch.linalg.inv(h), upper=True)
    w, steps = weight.double()[:, order], scales.double().repeat_interleave(k // scales.shape[1], 1)[:, order]
    codes = torch.empty_like(w)
    for i in range(k):
        codes[:, i] = to_codes((w[:, i] / steps[:, i]).float(), scheme).double()
        w[:, i:] -= torch.outer((w[:, i] - codes[:, i] * steps[:, i]) / inverse[i, i], inverse[i, i:])
    return codes[:, order.argsort()].float()
