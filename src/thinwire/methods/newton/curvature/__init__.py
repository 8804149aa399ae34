"""Models of the global Hessian for `newton`: what each process adds to one, and how it is solved."""

from thinwire.errors import InputError
from thinwire.methods.newton.curvature.base import Curvature, Model
from thinwire.methods.newton.curvature.full import Full, FullLinear
from thinwire.methods.newton.curvature.partial import Partial, block_count
from thinwire.methods.newton.shards import LinearShards, Shards

__all__ = ["Curvature", "Full", "Model", "Partial", "curvature_for"]

# The widest matrix for which the full Hessian is the default: of a linear model, and of any other problem.
FULL_LINEAR, FULL_OTHER = 256, 64
# The most values that a model may hold: by default, and on request.
ROOMY, TOO_LARGE = 1 << 25, 1 << 29


def curvature_for(shards: Shards, form: str, fused: bool) -> Curvature | None:
    """The form is chosen from shapes alone, which all processes share."""
    size = len(shards.oracle.problem.x0)
    if isinstance(shards, LinearShards):
        height = size // shards.problem.outputs
        size, blocks = height if shards.problem.quadratic else size, block_count(shards.problem) * height**2
    elif form in ("blocks", "diagonal"):
        raise InputError(f"hessian={form!r} needs a linear model. Use 'auto' or 'full'.")
    if (form == "full" and size**2 > TOO_LARGE) or (form == "blocks" and blocks > TOO_LARGE):
        raise InputError(f"hessian={form!r} is too large for this model. Use 'auto'.")
    if not isinstance(shards, LinearShards):
        return Full(shards) if form == "full" or size <= FULL_OTHER else None
    if form == "full" or (form == "auto" and size <= FULL_LINEAR):
        if not (fused and size <= FULL_LINEAR and shards.problem.x0.is_cpu):
            return FullLinear(shards)
        from thinwire.methods.newton.curvature.fused import Fused

        return Fused(shards)
    return Partial(shards, "diagonal" if form == "auto" and blocks > ROOMY else form)
