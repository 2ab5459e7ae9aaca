"""Dimensionality reduction with PCA, ICA, NMF or an autoencoder."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np

from dacli.arrays import Floats, compute_rms_scale
from dacli.errors import InputError
from dacli.limits import MAX_SAMPLE_VALUES
from dacli.serialization import ArraySerializable
from dacli.unsupervised import neural, pca
from dacli.unsupervised import rows as row_utils
from dacli.unsupervised.rows import Rows, RowStream, get_block_size, map_rows, subsample_rows, validate_rows
from dacli.unsupervised.scaling import Scaling, fit_scaling
from dacli.unsupervised.settings import Autoencoder, Compression, Ica, Nmf, Pca, Reduction, Uncompressed

MAX_STREAMED_COMPONENTS = 40
"""Applies if no count is given. Each component takes the memory of a few frames."""
_EXTRA_STREAMED_AXES = 22
"""Computed in addition to the requested ones, to speed up convergence."""
_EXTRA_AUTOENCODER_AXES = 64
"""The network's input is this many principal scores beyond its components, which keeps images cheap."""
_MAX_ITERATIVE_ROWS = 20_000


@dataclass(frozen=True)
class Reducer(ArraySerializable):
    """A fitted map between rows and latent components. A row is `divisors · (offset + weights @ basis)`."""

    divisors: Floats
    """(columns,): the scaling under which errors were minimised."""
    offset: Floats
    """(columns,)"""
    basis: Floats | None = None
    """(weights, columns), or None for no compression."""
    projection: Floats | None = None
    """(columns, weights), or None to solve for non-negative weights."""
    encoder: neural.Perceptron | None = None
    """From weights to latent components. Without an autoencoder, the two are the same."""
    decoder: neural.Perceptron | None = None

    def __post_init__(self) -> None:
        if (self.encoder is None) != (self.decoder is None):
            raise ValueError("`encoder` and `decoder` must be given together")

    @property
    def component_count(self) -> int:
        if self.encoder:
            return len(self.encoder.layers[-1][1])
        return len(self.offset if self.basis is None else self.basis)

    def encode(self, values: Floats) -> Floats:
        """Map `values` (rows, columns), in the data's units, to (rows, components)."""
        centred = validate_rows(values, self.offset.dtype) / self.divisors
        centred -= self.offset
        if self.basis is None:
            return centred
        if self.projection is None:
            return _solve_non_negative_weights(centred, self.basis)
        weights = centred @ self.projection
        return self.encoder(weights) if self.encoder else weights

    def decode(self, latent: Floats) -> Floats:
        """Map `latent` (rows, components) to (rows, columns), in the data's units."""
        weights = self.decoder(latent) if self.decoder else latent
        if self.basis is not None:
            weights = np.asarray(weights, self.basis.dtype) @ self.basis
        return (weights + self.offset) * self.divisors

    def encode_blocks(self, rows: Rows, jobs: int = 1) -> tuple[Floats, Floats]:
        """Return the latent components and RMS errors of `rows`, without copying them all at once."""

        def encode_block(block: Floats) -> tuple[Floats, Floats]:
            latent = self.encode(block)
            return latent.astype(float), self.compute_errors(block, latent)

        # Each block reads the whole basis, so it should have at least a few rows.
        block_size = max(get_block_size(rows), min(16, get_block_size(rows, 8_000_000)))
        return map_rows(encode_block, rows, "Encoding", jobs=jobs, block_size=block_size)

    def compute_effects(self, latent: Floats) -> Floats:
        """Return (components, columns): the change per standard deviation of `latent`, at its mean."""
        mean, half_steps = latent.mean(axis=0), np.diag(latent.std(axis=0) / 2)
        return self.decode(mean + half_steps) - self.decode(mean - half_steps)

    def compute_errors(self, values: Floats, latent: Floats) -> Floats:
        """Return each row's RMS error, after scaling, when it is reconstructed from `latent`."""
        return row_utils.compute_rms_errors(values, self.decode(latent), self.divisors)


@dataclass(frozen=True)
class ReductionFit:
    reducer: Reducer
    variance_ratios: Floats = field(default_factory=lambda: np.empty(0))
    """The fraction of the variance along each principal axis, as a baseline for any method."""
    converged: bool = True
    learning_curves: neural.LearningCurves | None = None


def fit_reducer(
    values: Floats, settings: Compression | None = None, scaling: Scaling | None = None, random_state: int = 0
) -> ReductionFit:
    """Fit a reducer to samples.

    Parameters
    ----------
    values : (rows, columns), or a stack of images (rows, height, width), all finite
    settings : the method and component count. Default: PCA, with the components above the noise level
    scaling : from `fit_scaling`. Default: the mode `auto`
    random_state : the seed of all random draws
    """
    is_image, values = np.ndim(values) > 2, validate_rows(values)
    settings, scaling = settings or Pca(), scaling or fit_scaling(values, is_image=is_image)
    scaled = scaling(values)
    if isinstance(settings, Uncompressed):
        return ReductionFit(Reducer(scaling.divisors, scaled.mean(axis=0)))
    check_reduction(values, settings)
    principal, count = _select_principal_axes(scaled, settings, scaling.is_profile, random_state)
    axes = principal.axes[:count]
    pca_fit = ReductionFit(Reducer(scaling.divisors, principal.mean, axes, axes.T), principal.variance_ratios)
    match settings:
        case Ica():
            return _fit_ica(pca_fit, principal, scaled, random_state)
        case Nmf():
            return _fit_nmf(pca_fit, scaled, settings, random_state)
        case Autoencoder():
            return _fit_autoencoder(pca_fit, principal, scaled, settings, random_state)
    return pca_fit


def reduce_stream(
    rows: RowStream, mean: Floats, settings: Reduction, random_state: int = 0, jobs: int = 1
) -> tuple[ReductionFit, Floats, Floats, Floats]:
    """Return a fit to an unscaled stream, and each row's components, RMS error and RMS deviation.

    ICA and the autoencoder are fitted to the principal scores.
    """
    max_count = settings.components or min(settings.most_components or len(rows), MAX_STREAMED_COMPONENTS)

    def count_components(ratios: Floats) -> int:
        if settings.variance is None:
            count = pca.estimate_rank_from_spectrum(ratios, rows.shape)
        else:
            count = pca.PrincipalAxes(mean, mean, ratios).count_components(settings.variance)
        return min(settings.components or count, max_count, len(ratios))

    axis_count = max_count + _EXTRA_STREAMED_AXES
    principal, scores, squares = pca.fit_streamed_axes(rows, mean, axis_count, count_components, jobs)
    settings = settings.model_copy(update={"components": count_components(principal.variance_ratios)})
    fit = fit_reducer(scores, settings, fit_scaling(scores, "none", is_image=True), random_state)
    latent, errors = fit.reducer.encode_blocks(scores)
    assert fit.reducer.basis is not None
    assert fit.reducer.projection is not None
    reducer = replace(
        fit.reducer,
        divisors=np.ones_like(principal.mean),
        offset=principal.mean + fit.reducer.offset.astype(np.float32) @ principal.axes,
        basis=fit.reducer.basis.astype(np.float32) @ principal.axes,
        projection=(fit.reducer.projection.T.astype(np.float32) @ principal.axes).T,
    )
    squared_errors = errors**2 * scores.shape[1] + np.maximum(squares - np.vecdot(scores, scores), 0)
    fit = replace(fit, reducer=reducer, variance_ratios=principal.variance_ratios)
    return fit, latent, np.sqrt(squared_errors / len(mean)), np.sqrt(squares / len(mean))


def check_reduction(values: Rows, settings: Reduction) -> None:
    """Raise `InputError` if `settings` cannot be applied to `values`."""
    row_count, column_count = values.shape
    if (settings.components or 1) > min(values.shape):
        raise InputError(
            f"`components` must be at most {min(values.shape)} for {row_count} rows of training data "
            f"with {column_count} columns; got {settings.components}."
        )
    if isinstance(values, RowStream):
        max_count = MAX_SAMPLE_VALUES // column_count - _EXTRA_STREAMED_AXES
        if (count := settings.components or MAX_STREAMED_COMPONENTS) > max_count:
            fix = f"Set `components` to at most {max_count}, or reduce" if max_count > 0 else "Reduce"
            raise InputError(
                f"{count} components of frames of {column_count:,} pixels do not fit in memory. "
                f"{fix} the frame size with --binning or --roi."
            )
    elif isinstance(settings, Nmf) and not settings.shift and values.min() < 0:
        raise InputError(
            f"NMF needs non-negative data, but {np.sum(values < 0):,} values are negative, down to "
            f"{values.min():.3g}. If that is a baseline or noise, add `shift: true` to `method: nmf` "
            "(for `dacli reduce`, --set model.shift=true); otherwise use pca or ica."
        )


def _get_max_components(scaled: Floats, settings: Reduction) -> int:
    return settings.components or min(settings.most_components or len(scaled), *scaled.shape)


def _select_principal_axes(
    scaled: Floats, settings: Reduction, is_profile: bool, seed: int
) -> tuple[pca.PrincipalAxes, int]:
    """Return principal axes and the component count, computing more axes until they cover that count."""
    max_count, axis_count = _get_max_components(scaled, settings), settings.components or 1
    while True:
        principal = pca.fit_principal_axes(scaled, axis_count + _EXTRA_AUTOENCODER_AXES, seed)
        if settings.components:
            return principal, settings.components
        if settings.variance:
            count = min(principal.count_components(settings.variance), max_count)
        else:
            count = min(pca.estimate_rank(scaled, principal.variance_ratios, is_profile, seed), max_count)
        if count < len(principal.axes) or len(principal.axes) >= max_count:
            return principal, count
        axis_count = 2 * count


def _fit_ica(pca_fit: ReductionFit, principal: pca.PrincipalAxes, scaled: Floats, seed: int) -> ReductionFit:
    from sklearn.decomposition import FastICA

    count = pca_fit.reducer.component_count
    if count > principal.rank:
        raise InputError(f"ICA needs `components` ≤ the rank of the data, {principal.rank}; got {count}.")
    sample = subsample_rows(scaled, _MAX_ITERATIVE_ROWS, np.random.default_rng(seed))
    scores = principal.transform(sample, count)
    stds = scores.std(axis=0)
    ica = FastICA(whiten=False, max_iter=400, random_state=seed)
    with warnings.catch_warnings(action="ignore"):  # The report notes a lack of convergence.
        converged = bool(ica.fit(scores / stds).n_iter_ < ica.max_iter)
    projection = (principal.axes[:count].T / stds) @ ica.components_.T
    basis = (ica.mixing_.T * stds) @ principal.axes[:count]
    # ICA determines neither order nor sign: sort by decreasing norm, and make the largest entry positive.
    order = np.argsort(-np.linalg.norm(basis, axis=1))
    signs = np.sign(basis[np.arange(count), np.abs(basis).argmax(axis=1)])
    basis, projection = (basis * signs[:, None])[order], (projection * signs)[:, order]
    reducer = replace(pca_fit.reducer, basis=basis, projection=projection)
    return replace(pca_fit, reducer=reducer, converged=converged)


def _fit_nmf(pca_fit: ReductionFit, scaled: Floats, settings: Nmf, seed: int) -> ReductionFit:
    """Add components until they explain `settings.variance`. NMF needs at least as many as PCA."""
    from sklearn.decomposition import NMF

    offset = np.minimum(scaled.min(axis=0), 0)
    sample = subsample_rows(scaled, _MAX_ITERATIVE_ROWS, np.random.default_rng(seed))
    shifted = sample - offset
    count, max_count = pca_fit.reducer.component_count, _get_max_components(sample, settings)
    max_error = max(1 - settings.variance, 1e-4) * sample.var(axis=0).mean() if settings.variance else np.inf
    while True:
        nmf = NMF(count, init="nndsvda", max_iter=400, tol=1e-3, random_state=seed)
        with warnings.catch_warnings(action="ignore"):  # The explained variance shows a poor convergence.
            nmf.fit(shifted / compute_rms_scale(shifted))
        norms = np.linalg.norm(nmf.components_, axis=1, keepdims=True)
        basis = nmf.components_ / np.where(norms > 0, norms, 1)
        unscaled = Reducer(np.ones_like(offset), offset, basis)
        latent, errors = unscaled.encode_blocks(sample)
        if count >= max_count or np.mean(errors**2) <= max_error:
            basis = basis[np.argsort(-np.sum(latent**2, axis=0))]
            return replace(pca_fit, reducer=Reducer(pca_fit.reducer.divisors, offset, basis))
        count = min(max_count, count + 1 + count // 5)


def _solve_non_negative_weights(values: Floats, basis: Floats) -> Floats:
    from scipy.optimize import nnls

    # With basisᵀ = QR, each row's problem has only as many equations as components.
    orthonormal, triangular = np.linalg.qr(basis.T)
    return np.array([nnls(triangular, target, maxiter=50 * len(basis))[0] for target in values @ orthonormal])


def _fit_autoencoder(
    pca_fit: ReductionFit, principal: pca.PrincipalAxes, scaled: Floats, settings: Autoencoder, seed: int
) -> ReductionFit:
    count, rng = pca_fit.reducer.component_count, np.random.default_rng(seed)
    axes = principal.axes[: count + _EXTRA_AUTOENCODER_AXES]
    scores = principal.transform(scaled, len(axes))
    scale = compute_rms_scale(scores[:, :count])
    scores /= scale
    # The skip connections pass the leading scores through, so training starts from PCA.
    shortcut = np.eye(len(axes), count)
    networks = [
        neural.Perceptron.initialize([len(axes), *settings.layers, count], rng, shortcut),
        neural.Perceptron.initialize([count, *reversed(settings.layers), len(axes)], rng, shortcut.T),
    ]
    options = neural.TrainingOptions("squared", settings.epochs, settings.patience, settings.learning_rate)
    training, validation = neural.split_validation(scores, scores, rng)
    (encoder, decoder), curves = neural.train_networks(networks, training, validation, options, rng)
    basis, projection = axes * scale, axes.T / scale
    reducer = replace(pca_fit.reducer, basis=basis, projection=projection, encoder=encoder, decoder=decoder)
    return replace(pca_fit, reducer=reducer, learning_curves=curves)
