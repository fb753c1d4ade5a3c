import pytest
import torch

from training.recipes.losses import LOSSES, divergence, sharpen

P = torch.tensor([0.4, 0.3, 0.2, 0.1])  # the target's
Q = torch.tensor([0.1, 0.2, 0.3, 0.4])  # the drafter's
TOP = torch.tensor([[0, 1, 2]])  # the last token is the bucket for the rest


def kl(a, b):
    return (a * (a / b).log()).sum()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("forward_kl", kl(P, Q)),
        ("reverse_kl", kl(Q, P)),
        ("jsd", (kl(P, (P + Q) / 2) + kl(Q, (P + Q) / 2)) / 2),
        ("acceptance", -torch.tensor(3 / 5).log()),
    ],
)
def test_each_loss_is_its_formula(name, expected):
    found = divergence(name, Q.log()[None], TOP, sharpen(P[None, :3], 1))
    torch.testing.assert_close(found[0], expected)


def test_tvd_plus_plus_descends_the_total_variation():
    logits = Q.log()[None].requires_grad_()
    (ours,) = torch.autograd.grad(divergence("tvd++", logits, TOP, P[None]).sum(), logits)
    (plain,) = torch.autograd.grad((logits.softmax(1) - P).abs().sum() / 2, logits)
    assert torch.cosine_similarity(ours, plain) > 0.999
    assert ours.norm() > plain.norm()


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_leads_to_the_target_even_with_a_top_token_missing(name):
    logits = torch.zeros(1, 50, requires_grad=True)
    optimiser = torch.optim.Adam([logits], 0.05)
    draft_ids = torch.tensor([[7, 3, -1]])
    buckets = torch.tensor([[0.6, 0.3, 0.01, 0.09]])
    for _ in range(300):
        optimiser.zero_grad()
        divergence(name, logits, draft_ids, buckets).sum().backward()
        optimiser.step()
    torch.testing.assert_close(
        logits.softmax(1)[0, [7, 3]], torch.tensor([0.6, 0.3]), atol=0.05, rtol=0
    )


def test_sharpening_does_not_underflow():
    buckets = sharpen(torch.tensor([[4e-5, 1e-5]]), 16)
    assert buckets[0, 0] > 0.999
    assert buckets.sum() == pytest.approx(1)
