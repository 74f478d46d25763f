"""Matrix factorisation with Bayesian personalised ranking (Rendle et al., 2009)."""

from torch import Tensor

from embscale.models.base import Batch, Block, Context, Embeddings


class BPR(Embeddings):
    """A score is the dot product of a user's and an item's row, and the loss is -log sigmoid(positive - negative)."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, tables={"embedding": context.xavier("normal")})

    def batch_rows(self, block: Block, batch: Batch) -> Tensor:
        return block.table("embedding", batch.nodes)

    def embed(self, block: Block) -> Tensor:
        return block.table("embedding")
