"""LightGCN (He et al., 2020): BPR on embeddings that are propagated over the training graph."""

from torch import Tensor

from embscale.config.section import NonNegativeInt
from embscale.models.base import Batch, Block, Context, Embeddings
from embscale.ops.graph import Graph, Route
from embscale.ops.propagate import propagate_embeddings


class LightGCN(Embeddings):
    """A final embedding is the mean of layers 0 to `layers` of propagation by D^-1/2 A D^-1/2."""

    lr_multiplier = 3.0  # a row is only a third of its own final embedding

    def __init__(self, context: Context, layers: NonNegativeInt) -> None:
        super().__init__(context, tables={"embedding": context.xavier("uniform")})
        self.layer_count = layers

    @property
    def graph(self) -> Graph:
        """The normalised training graph."""
        return self.context.graph

    @property
    def graphs(self) -> list[Graph]:
        """The graph of each layer."""
        return [self.graph] * self.layer_count

    def begin_step(self, batch: Batch) -> None:
        self.route = Route.from_graphs(self.graphs, self.context.nodes, batch.nodes)

    def batch_rows(self, block: Block, batch: Batch) -> Tensor:
        return propagate_embeddings(block.table("embedding", self.route.inputs), self.route)

    def embed(self, block: Block) -> Tensor:
        return propagate_embeddings(block.table("embedding"), Route.from_graphs(self.graphs, self.context.nodes))
