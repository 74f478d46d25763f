"""The three kinds of model, identified by the names of their base classes, so that a solver imports no Lightning."""

_KINDS = {
    "embscale.models.base.Recommender": "blocks",
    "embscale.models.model.Model": "autograd",
    "embscale.solvers.base.Solver": "solver",
}


def get_model_kind(model_class: object) -> str | None:
    """Return the `Footprint.kind` of `model_class`, or None if it is not the class of a model."""
    names = {f"{base.__module__}.{base.__name__}" for base in getattr(model_class, "__mro__", ())}
    return next((kind for name, kind in _KINDS.items() if name in names), None)
