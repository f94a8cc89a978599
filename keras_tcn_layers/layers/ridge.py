"""Ridge regression with a cross-validated penalty."""

import numpy as np

FOLD_COUNT = 5
# The candidate penalties, relative to the mean diagonal element of the Gram matrix.
_RELATIVE_PENALTIES = np.append(np.logspace(-9, 2, 23), np.inf)
# Squared errors below this fraction of the sum of the squared outputs are treated as equal.
_ERROR_TOLERANCE = 1e-9


def solve_ridge(x: np.ndarray, y: np.ndarray, penalty: float) -> np.ndarray:
    """Return the ridge weights from the rows of `x` to those of `y`. An infinite `penalty` gives zeros."""
    if penalty == np.inf:
        return np.zeros((x.shape[1], y.shape[1]))
    return np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ y)


def select_penalty(x: np.ndarray, y: np.ndarray) -> float:
    """Select the ridge penalty by cross-validation on `FOLD_COUNT` folds of consecutive rows.

    Args:
        x: The inputs, of shape `(rows, inputs)`.
        y: The outputs, of shape `(rows, outputs)`.

    Returns:
        The penalty, which is infinite if `x` does not predict `y`.
    """
    folds = zip(np.array_split(x, FOLD_COUNT), np.array_split(y, FOLD_COUNT), strict=True)
    fold_statistics = [
        (x_fold.T @ x_fold, x_fold.T @ y_fold, np.vdot(y_fold, y_fold)) for x_fold, y_fold in folds
    ]
    gram, moments, squared_sum = (np.sum(terms, 0) for terms in zip(*fold_statistics, strict=True))
    if not gram.any():
        return np.inf
    penalties = _RELATIVE_PENALTIES * np.trace(gram) / len(gram)

    # The squared error on each held-out fold. One eigendecomposition of the other folds' Gram matrix yields
    # it for all penalties.
    errors = np.zeros((FOLD_COUNT, len(penalties)))
    for fold, (fold_gram, fold_moments, fold_squared_sum) in enumerate(fold_statistics):
        eigenvalues, eigenvectors = np.linalg.eigh(gram - fold_gram)
        train_moments = eigenvectors.T @ (moments - fold_moments)
        shrinkage = 1 / (np.maximum(eigenvalues, 0) + penalties[:, None])
        quadratic = (eigenvectors.T @ fold_gram @ eigenvectors) * (train_moments @ train_moments.T)
        linear = (train_moments * (eigenvectors.T @ fold_moments)).sum(1)
        errors[fold] = (
            ((shrinkage @ quadratic) * shrinkage).sum(1) - 2 * shrinkage @ linear + fold_squared_sum
        )

    # Errors far above the median count logarithmically, so that one outlier does not determine the penalty.
    errors = np.maximum(errors, 0)
    typical_error = np.median(errors.min(1)) + _ERROR_TOLERANCE * squared_sum + np.finfo("float64").tiny
    return float(penalties[np.log(errors + typical_error).sum(0).argmin()])
