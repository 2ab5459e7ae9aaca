"""Settings of the reducers, the clusterers, the outlier detectors and the surrogate's regressors."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from dacli.settings import Settings, set_default_tag

Scale = Literal["auto", "none", "standard"]
LayerWidth = Annotated[int, Field(ge=1, le=1024)]
OutlierMethod = Literal["auto", "svd", "dbscan", "iforest", "knn", "lof", "autoencoder"]
OUTLIER_METHODS: tuple[OutlierMethod, ...] = get_args(OutlierMethod)
DEFAULT_MIN_SAMPLES = 5
DEFAULT_COMPRESSION = {"variance": 0.99999, "most_components": 32}
"""PCA for a surrogate. It keeps nearly all variance, as no prediction can recover what it discards."""


class _ReductionSettings(Settings):
    method: str
    components: int | None = Field(None, ge=1)
    """The number of latent components. Default: those above the noise level."""
    variance: float | None = Field(None, gt=0, le=1)
    """The fraction of the variance to explain, if `components` is not given."""
    most_components: int | None = Field(None, ge=1)
    """An upper limit on the number of components that the noise level or `variance` selects."""


class _MlpSettings(Settings):
    layers: tuple[LayerWidth, ...] = Field((64, 32), min_length=1, max_length=6)
    """The number of units in each hidden layer. A decoder has them in reverse order."""
    epochs: int = Field(100, ge=1, le=10_000)
    """The maximum number of training epochs, each of 25 batches of 128 rows."""
    patience: int = Field(12, ge=1)
    """Stop after this many epochs without a lower validation loss."""
    learning_rate: float = Field(0.005, gt=0, le=1)
    """The initial learning rate of the Adam optimiser."""


class Pca(_ReductionSettings):
    method: Literal["pca"] = "pca"
    """Principal component analysis: the optimal linear compression."""


class Ica(_ReductionSettings):
    method: Literal["ica"] = "ica"
    """Independent component analysis, which separates sources that vary independently."""


class Nmf(_ReductionSettings):
    method: Literal["nmf"] = "nmf"
    """Non-negative matrix factorisation: each row is a sum of non-negative parts."""
    shift: bool = False
    """Shift each column that has negative values, such as a baseline, so that its minimum is zero."""


class Autoencoder(_MlpSettings, _ReductionSettings):
    method: Literal["autoencoder"] = "autoencoder"
    """A neural network that starts from PCA and learns the nonlinear structure that PCA misses."""


class Uncompressed(Settings):
    method: Literal["none"] = "none"
    """Keep every column."""


Reduction = Pca | Ica | Nmf | Autoencoder
ReductionChoice = Annotated[Reduction, Field(discriminator="method"), set_default_tag("method", "pca")]
Compression = Reduction | Uncompressed
CompressionChoice = Annotated[Compression, Field(discriminator="method"), set_default_tag("method", "pca")]


class Kmeans(Settings):
    method: Literal["kmeans"] = "kmeans"
    """Compact clusters, each around its mean."""
    clusters: int | None = Field(None, ge=1, le=1000)
    """The number of clusters. Default: chosen from the data."""


class Dbscan(Settings):
    method: Literal["dbscan"] = "dbscan"
    """Dense regions of any shape. Other rows are noise."""
    radius: float | None = Field(None, gt=0, le=1e100)
    """The neighbourhood radius, after scaling and reduction. Default: chosen from the data."""
    min_samples: int | None = Field(None, ge=1)
    """The rows within `radius` of a core row, itself included. Default: 5, or chosen with the radius."""


Clustering = Kmeans | Dbscan
ClusteringChoice = Annotated[Clustering, Field(discriminator="method"), set_default_tag("method", "kmeans")]


class Detector(Settings):
    method: OutlierMethod = "auto"
    """The outlier score. `auto` tests monitors for each kind of fault, and is `knn` on a feature table."""
    contamination: float | None = Field(None, ge=0, le=0.5)
    """Flag this fraction with the highest scores, in addition to dead channels."""
    threshold: float | None = Field(None, gt=0)
    """Flag scores above this. Without it and `contamination`, it is estimated from the scores."""
    neighbours: int = Field(15, ge=1, le=200)
    """For knn, lof and dbscan; capped at a third of the rows. Keep it above the rows with the same fault."""
    trees: int = Field(100, ge=1, le=2000)
    """The number of trees, for iforest."""

    @model_validator(mode="after")
    def _check_exclusive_keys(self) -> Self:
        if self.contamination is not None and self.threshold is not None:
            raise ValueError("give `contamination` or `threshold`, not both")
        return self


class Ridge(Settings):
    kind: Literal["ridge"] = "ridge"
    """A linear map."""
    ridge: float | None = Field(None, gt=0)
    """The penalty on squared weights. Default: the one with the lowest leave-one-out error."""


class GaussianProcess(Settings):
    kind: Literal["gaussian-process"] = "gaussian-process"
    """A smooth map, with its length scales and noise fitted by maximum likelihood. Best with few pairs."""


class Mlp(_MlpSettings):
    kind: Literal["mlp"] = "mlp"
    """A neural network that starts from the linear map. Best with many pairs."""


Regression = Ridge | GaussianProcess | Mlp
RegressionChoice = Annotated[
    Regression, Field(discriminator="kind"), set_default_tag("kind", "gaussian-process")
]
