"""What the estimators share: agreement between ranks, the split, cross-validation and the run."""

import warnings
from collections.abc import Mapping
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from thinwire import seeds
from thinwire.cluster.cluster import workers_of
from thinwire.cluster.group import Group, join
from thinwire.data.splits import split_rows
from thinwire.errors import InputError, RunError
from thinwire.estimator.narrowing import Narrowing
from thinwire.methods.status import FAILURES
from thinwire.options import COUNT, FLAG, NATURAL, Rule
from thinwire.problems.linear import Linear
from thinwire.runs.loop import Result, Run
from thinwire.runs.plan import device_of
from thinwire.runs.settings import Settings

# float32 data of up to this many values is fitted in float64, which costs little and suits unscaled columns.
WIDENED_UP_TO = 1 << 22
FOLDS = Rule("a whole number, 2 or more", lambda value: COUNT.holds(value) and value > 1, int)


class LinearModel(BaseEstimator):
    """Subclasses name their penalty's parameter, and turn rows into a problem."""

    _penalty_name: str
    _penalty_rule: Rule

    fit_intercept: bool
    method: str
    workers: int | None
    split: str
    tol: float | None
    max_iter: int | None
    cv: int
    options: dict[str, Any] | None
    device: Any
    distributed: bool
    random_state: int | None

    def _penalty(self, value: float) -> float:
        """The factor of ½‖W‖² beside the sum of the rows' losses."""
        raise NotImplementedError

    def _describe(self, y: np.ndarray, weights: np.ndarray | None) -> Any:
        """Check this rank's targets, and return what the other ranks must know of them."""
        raise NotImplementedError

    def _problem(self, X: Any, y: np.ndarray, weights: np.ndarray | None, targets: list[Any]) -> Linear:
        """This rank's problem, given every rank's description."""
        raise NotImplementedError

    def _keep(self, weight: np.ndarray, bias: np.ndarray, y: np.ndarray) -> None:
        self.coef_, self.intercept_ = weight, bias

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Under torchrun, every rank must call this with its own rows, and all get the same model."""
        settings = self._settings()
        device = device_of(settings)
        group = join(device, settings.timeout) if FLAG.check("distributed", self.distributed) else Group()
        X, y, weights, values, facts = group.together(lambda: self._checked(X, y, sample_weight))
        if group.size > 1:
            self._require_agreement(group, X, y, values)
        ranks = group.share(facts) if group.size > 1 else [facts]
        if not any(rank["weighty"] for rank in ranks):
            raise InputError("sample_weight is zero for every row. At least one weight must be above zero.")
        dtype = X.dtype
        if dtype == np.float32 and sum(rank["entries"] for rank in ranks) <= WIDENED_UP_TO:
            X = X.astype(np.float64)
        rows = [rank["rows"] for rank in ranks]
        X, narrowing = Narrowing.of(X, rows, group) if self.method == "newton" else (X, None)

        def prepare() -> tuple[Linear, list[int]]:
            problem = self._problem(X, y, weights, [rank["targets"] for rank in ranks])
            workers = workers_of(group.rank, group.size, settings.workers or group.size)
            if len(workers) == 1 and self.split == "contiguous":
                return problem.to(device), [problem.rows]
            shards = split_rows(self.split, problem.rows, len(workers), problem.labels, settings.seed)
            return problem.select(np.concatenate(shards)).to(device), [len(shard) for shard in shards]

        problem, sizes = group.together(prepare)
        if group.size > 1:
            sizes = [size for own in group.share(sizes) for size in own]
        value = values[0] if len(values) == 1 else self._cross_validate(problem, sizes, settings, group, values)
        problem.l2 = self._penalty(value) / sum(sizes)
        result = _solve(problem, sizes, settings, group)

        setattr(self, f"{self._penalty_name}_", value)
        self.status_, self.history_ = result.status, result.history
        self.n_iter_ = np.array([result.history[-1]["step"]])
        # Ranks with other processors or threads may round differently, and all must keep the same model.
        model = problem.tensors(group.broadcast_(result.x)) if group.size > 1 else result.tensors
        weight, bias = (model[name].cpu().numpy().astype(dtype, copy=False) for name in ("weight", "bias"))
        self._keep(weight if narrowing is None else narrowing.widen(weight), bias, y)
        return self

    def _settings(self) -> Settings:
        if not isinstance(self.options or {}, Mapping):
            raise InputError(f"options must be a dict of settings, not {self.options!r}.")
        if misplaced := sorted({"processes", "split", "checkpoint_every"} & set(self.options or {})):
            raise InputError(
                f"options cannot hold {misplaced[0]}. An estimator takes `split` itself, gets its processes from "
                "torchrun, and writes no files."
            )
        return Settings.of(
            **{
                "method": self.method,
                "workers": self.workers,
                "steps": None if self.max_iter is None else NATURAL.check("max_iter", self.max_iter),
                "tol": self.tol,
                "seed": NATURAL.check("random_state", self.random_state or 0),
                "device": self.device,
                # Estimators are fitted many times over, which repays loading the compiled steps.
                **({"fused": True} if self.method == "newton" else {}),
                **(self.options or {}),
            }
        )

    def _checked(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, ...]:
        """Everything that one rank can refuse on its own. NaN in X is left to the problem, which looks anyway."""
        given = getattr(self, self._penalty_name)
        values = [
            self._penalty_rule.check(self._penalty_name, value)
            for value in (given if np.ndim(given) == 1 and len(given) else [given])
        ]
        FLAG.check("fit_intercept", self.fit_intercept)
        if len(values) > 1:
            FOLDS.check("cv", self.cv)
        try:
            if _is_plain(X, y):
                self.n_features_in_ = X.shape[1]
                self.__dict__.pop("feature_names_in_", None)
            else:
                many = self.__sklearn_tags__().target_tags.multi_output
                X, y = validate_data(self, X, y, multi_output=many, y_numeric=many, **_MATRIX)
            weights = None if sample_weight is None else _row_weights(sample_weight, len(y))
            facts = {
                "rows": len(y),
                "entries": int(X.size),
                "weighty": weights is None or bool(weights.any()),
                "targets": self._describe(y, weights),
            }
        except ValueError as error:
            raise InputError(str(error)) from error
        return X, y, weights, values, facts

    def _require_agreement(self, group: Group, X: Any, y: np.ndarray, values: list[float]) -> None:
        parameters = {name: repr(value) for name, value in self.get_params().items() if name != "device"}
        names = getattr(self, "feature_names_in_", ())
        group.require_same(
            parameters
            | {
                self._penalty_name: values,
                "columns": X.shape[1],
                "dtype": str(X.dtype),
                "sparse": hasattr(X, "tocsr"),
                "targets": y.shape[1:],
            }
            | {f"column {place}": name for place, name in enumerate(names)}
        )

    def _cross_validate(
        self, problem: Linear, sizes: list[int], settings: Settings, group: Group, values: list[float]
    ) -> float:
        """The value with the least held-out loss over all ranks. Rows are held out by a weight of zero."""
        folds = torch.from_numpy(_folds(problem, self.cv, group, settings.seed)).to(problem.x0.device)
        weights = problem.x0.new_ones(problem.rows) if problem.sample_weight is None else problem.sample_weight
        totals = torch.zeros(len(values) + 1, dtype=torch.float64)
        for fold in range(self.cv):
            training, held_out = copy(problem), copy(problem)
            training.sample_weight, held_out.sample_weight = weights * (folds != fold), weights * (folds == fold)
            totals[-1] += float(held_out.sample_weight.sum())
            # From the strongest penalty down, each fit starting at the last one's result.
            for place in sorted(range(len(values)), key=lambda place: -self._penalty(values[place])):
                training.l2 = self._penalty(values[place]) / sum(sizes)
                training.x0 = _solve(training, sizes, settings, group).x
                totals[place] += held_out.score(training.x0)["loss"] * problem.rows
        *losses, weight = group.sum_(totals).tolist()
        if not weight:
            raise InputError(f"There are too few rows to cross-validate. Give one value of {self._penalty_name}.")
        self.cv_losses_ = np.array(losses) / weight
        return values[int(self.cv_losses_.argmin())]

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coef_")
        X = validate_data(self, X, reset=False, accept_sparse=("csr", "csc"), dtype=_MATRIX["dtype"])
        scores = X @ self.coef_.T
        scores += self.intercept_
        return scores

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


_MATRIX: dict[str, Any] = {
    "accept_sparse": "csr",
    "dtype": (np.float64, np.float32),
    "order": "C",
    "ensure_all_finite": False,
}


def _is_plain(X: Any, y: Any) -> bool:
    """Whether scikit-learn's validation, which takes longer than a small fit, has nothing to do."""
    return (
        (type(X) is np.ndarray or getattr(X, "format", None) == "csr")
        and type(y) is np.ndarray
        and X.dtype in _MATRIX["dtype"]
        and y.dtype.kind in "iuf"
        and (X.ndim, y.ndim) == (2, 1)
        and X.shape[0] == len(y)
        and 0 not in X.shape
        and bool(np.isfinite(y).all())
    )


def _row_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = np.asarray(sample_weight, dtype=np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"sample_weight must hold one finite number, 0 or more, for each of {rows} rows.")
    return weights


def _folds(problem: Linear, count: int, group: Group, seed: int) -> np.ndarray:
    """Each row's fold. Each class is dealt out in turn across all ranks; a class of one row is never held out."""
    labels = np.zeros(problem.rows, np.int64) if problem.labels is None else problem.labels
    counts = np.array(group.share(np.bincount(labels, minlength=problem.outputs + 1).tolist()))
    own, totals = counts[group.rank], counts.sum(0)
    shifts = totals.cumsum() - totals + counts[: group.rank].sum(0) - (own.cumsum() - own)
    order = np.lexsort((seeds.generator(seed, "folds", group.rank).random(problem.rows), labels))
    folds = np.empty_like(labels)
    folds[order] = (np.arange(problem.rows) + shifts[labels[order]]) % count
    return np.where(totals[labels] > 1, folds, -1)


def _solve(problem: Linear, sizes: list[int], settings: Settings, group: Group) -> Result:
    result = Run(problem, sizes, settings, group).finish(last_row_only=settings.log_every is None)
    if result.status in FAILURES:
        raise RunError(f"The fit ended as {result.status!r}. {result.advice}")
    if result.status != "converged":
        advice = "Raise max_iter." if result.status == "finished" else result.advice
        warnings.warn(f"The fit ended as {result.status!r}, not converged. {advice}", ConvergenceWarning, stacklevel=3)
    return result
