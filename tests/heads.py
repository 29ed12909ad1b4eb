"""A model that is little but a head, and losses as users write them."""

import torch
import torch.nn.functional as F
from torch import nn

CLASSES = 9001  # with 1,200 rows a rank, enough for several chunks


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].reshape(-1, logits.shape[-1]), labels[:, 1:].flatten())


def capped_and_smoothed(logits, labels):
    scores = (torch.tanh(logits / 3) * 3).float()
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten(), label_smoothing=0.1)


def transposed(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels)


def weighted_by_row(logits, labels):
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    return (losses.view_as(labels) * torch.arange(labels.shape[1]).to(losses)).mean()


def log_probabilities(logits, labels):
    return (logits / 0.7).log_softmax(-1).gather(2, labels.clamp(min=0)[..., None]).squeeze(2)


def less_the_spread(logits, labels):
    return logits.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1) - logits.logsumexp(-1)


def negative_log_likelihood(logits, labels):
    return F.nll_loss(logits.flatten(0, 1).log_softmax(-1), labels.flatten(), reduction="sum") / 999


def with_z_loss(logits, labels):
    return shifted(logits, labels) + logits.logsumexp(-1).square().mean()


def with_class_weights(logits, labels):
    weights = torch.linspace(0.5, 2, logits.shape[-1])
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), weights)


def over_tokens(logits, labels):
    return logits.log_softmax(1).gather(2, labels.clamp(min=0)[..., None])


FUSED = [shifted, capped_and_smoothed, weighted_by_row, log_probabilities, less_the_spread]
FUSED += [negative_log_likelihood]


class Tiny(nn.Module):
    def __init__(self, loss, classes=CLASSES, tied=False):
        super().__init__()
        self.table, self.head = nn.Embedding(classes, 8), nn.Linear(8, classes)
        self.loss, self.tied = loss, tied

    def forward(self, ids, labels):
        hidden = self.table(ids).tanh()
        return self.loss(hidden @ self.table.weight.T if self.tied else self.head(hidden), labels)


def batch(rows=4, tokens=600, classes=CLASSES):
    ids, labels = torch.randint(classes, (2, rows, tokens))
    return {"ids": ids, "labels": labels.masked_fill(ids % 5 == 0, -100)}
