"""Times RecBole 1.2.1. It runs in RecBole's own environment, and prints a line of JSON per cell."""

import json
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

STARTED = time.perf_counter()

import numpy as np  # noqa: E402
import scipy.sparse  # noqa: E402
import torch  # noqa: E402
from recbole.config import Config  # noqa: E402
from recbole.data import create_dataset, data_preparation  # noqa: E402
from recbole.trainer import Trainer  # noqa: E402
from recbole.utils import get_model, init_seed  # noqa: E402

from benchmarks.clock import Clock, iter_epochs  # noqa: E402

NAMES = {"bpr": "BPR", "neumf": "NeuMF", "lightgcn": "LightGCN", "sgl": "SGL"}

# RecBole's set-up uses these names, which NumPy and SciPy have dropped. Nothing in an epoch does.
vars(np).update(float_=np.float64, complex_=np.complex128, unicode_=np.str_)
scipy.sparse.dok_matrix._update = lambda matrix, entries: matrix._dict.update(entries)


def build_trainer(directory: Path, name: str, dim: int, device: str, seed: int = 1) -> tuple[Any, Any, Any, Any]:
    """Return a RecBole trainer and its three loaders, configured to compute what embscale does as fast as possible."""
    # NeuMF builds each pair's rows. A CPU is fastest while they stay in cache, and a GPU with as many as fit.
    pairs = max(2**21 // max(dim, 32), 2048) if device == "cpu" else 2**28 // max(dim, 128)
    settings = {
        "data_path": str(directory.parent),
        "benchmark_filename": ["train", "valid", "test"],
        "load_col": {"inter": ["user_id", "item_id"]},
        "eval_args": {"mode": "full", "order": "RO", "group_by": "user", "split": {"RS": [0.8, 0.1, 0.1]}},
        "metrics": ["NDCG", "Recall", "Precision", "Hit", "MRR", "MAP"],
        "topk": [5, 10, 20],
        "valid_metric": "NDCG@20",
        "eval_batch_size": pairs if name == "neumf" else 2**24,
        "reg_weight": 0.0,
        "use_gpu": device != "cpu",
        "gpu_id": "" if device == "cpu" else "0",
        "show_progress": False,
        "checkpoint_dir": str(directory.parent / "saved"),
        **dict.fromkeys(("embedding_size", "mf_embedding_size", "mlp_embedding_size"), dim),
    }
    config = Config(model=NAMES[name], dataset=directory.name, config_dict=settings)
    init_seed(seed, False)
    train, valid, test = data_preparation(config, create_dataset(config))
    return Trainer(config, get_model(NAMES[name])(config, train._dataset).to(config["device"])), train, valid, test


@contextmanager
def time_loader(loader: Any, budget: float) -> Iterator[Clock]:
    clock, kind = Clock(len(loader), budget), type(loader)
    loader.__class__ = type(
        kind.__name__, (kind,), {"__iter__": lambda self: clock.time_iterations(kind.__iter__(self))}
    )
    yield clock
    loader.__class__ = kind


def main() -> None:
    request, sys.argv = json.loads(sys.argv[1]), sys.argv[:1]  # RecBole reads the command line too
    warnings.simplefilter("ignore")
    torch.set_num_threads(request["threads"])
    since = STARTED
    for name, dim in request["cells"]:
        trainer, train, valid, _ = build_trainer(Path(request["directory"]), name, dim, request["device"])
        set_up = time.perf_counter() - since
        trainer.eval_collector.data_collect(train)
        timings = list[tuple[float, float]]()
        for epoch in iter_epochs(request["budget"], request["device"]):
            with time_loader(train, request["budget"]) as steps:
                trainer._train_epoch(train, epoch)
                training = steps.estimate_seconds(skip_warm_up=True)
            with time_loader(valid, request["budget"]) as users:
                trainer.evaluate(valid, load_best_model=False)
                timings.append((training, users.estimate_seconds(skip_warm_up=False)))
        training, validation = sorted(timings, key=sum)[(len(timings) - 1) // 2]
        result = {"set_up": set_up, "training": training, "validation": validation}
        print(json.dumps(result | {"scaled": steps.scaled or users.scaled}), flush=True)
        del trainer, train, valid
        since = time.perf_counter()


if __name__ == "__main__":
    main()
