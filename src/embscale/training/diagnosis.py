"""How the tested weights fit clean and noisy training pairs. It is measured once, after training."""

import numpy as np
import torch

from embscale.data.dataset import Dataset
from embscale.data.sampling import sample_triples
from embscale.models.losses import compute_bpr_losses
from embscale.models.objectives import Objective, SampleLosses
from embscale.ops import tiling
from embscale.ranking.scorer import Scorer

TRIPLE_COUNT = 2**14
_KEEP_ALL = Objective()


@torch.no_grad()
def measure_noise_fit(
    scorer: Scorer,
    data: Dataset,
    seed: int,
    batch_size: int,
    sample_losses: SampleLosses = compute_bpr_losses,
    objective: Objective = _KEEP_ALL,
) -> dict[str, float]:
    """Return `Record.fit` for `scorer`, on batches of `batch_size` triples of `data` drawn from `seed`.

    For clean and for noisy triples it has the fraction that is ranked as trained, and the mean of `sample_losses`. If
    `objective` drops samples, it also has the precision and the recall with which it drops the noise.
    """
    sample = sample_triples(data, seed, max(TRIPLE_COUNT // batch_size, 1) * batch_size)
    batches = tiling.split_slice(slice(0, len(sample.noisy)), batch_size)
    chunks = batches if scorer.device.type == "cuda" else [slice(None)]  # a GPU gathers the rows, as in a step
    scores = torch.cat([scorer.score_triples(sample.triples[:, chunk]) for chunk in chunks], 1).cpu()
    losses, is_fitted = sample_losses(scores), (scores[0] > scores[1]).numpy()
    triple_losses = losses.view(-1, len(is_fitted)).mean(0).numpy()
    metrics: dict[str, float] = {}
    for name, mask in (("clean", ~sample.noisy), ("noisy", sample.noisy)):
        if mask.any():
            metrics |= {f"{name}_fit": is_fitted[mask].mean(), f"{name}_loss": triple_losses[mask].mean()}

    # Where a triple is two samples, a false positive leaves its negative's label correct.
    is_mislabeled = np.stack([sample.noisy, sample.swapped]) if losses.ndim == 2 else sample.noisy
    is_dropped = ~torch.cat([objective.get_kept_mask(losses[..., batch]) for batch in batches], -1).numpy()
    if is_dropped.any() and is_mislabeled.any():
        metrics |= {"drop_precision": is_mislabeled[is_dropped].mean(), "drop_recall": is_dropped[is_mislabeled].mean()}
    return {key: float(value) for key, value in metrics.items()}
