"""BPR as a user would write it for `embscale.Model`."""

import torch
from torch import Tensor, nn

from embscale.data.datamodule import InteractionBatch
from embscale.data.dataset import Dataset
from embscale.models.model import Model


class CustomBPR(Model):
    """BPR on two `nn.Embedding` tables of width `dim`."""

    def __init__(self, data: Dataset, dim: int) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(data.n_users, dim), nn.Embedding(data.n_items, dim)
        for table in (self.users, self.items):
            nn.init.xavier_normal_(table.weight)

    def embed(self) -> tuple[Tensor, Tensor]:
        return self.users.weight, self.items.weight

    def loss(self, batch: InteractionBatch) -> Tensor:
        positive, negative = self.items(torch.stack([batch.positives, batch.negatives[:, 0]]))
        return -torch.log(1e-10 + torch.sigmoid((self.users(batch.users) * (positive - negative)).sum(1))).mean()
