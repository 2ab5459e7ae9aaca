"""Loading a source as cleaned, finite rows, which are held in memory or streamed from their files."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dacli.arrays import Bools, Floats, Ints
from dacli.config.base import InMemory
from dacli.errors import InputError
from dacli.formatting import format_list
from dacli.limits import MAX_SAMPLE_VALUES
from dacli.readers import samples as reader
from dacli.readers.samples import MAX_MAGNITUDE, Samples, check_memory_limit, load_samples, open_samples
from dacli.tasks.samples.config import CleaningSettings, FrameSource
from dacli.unsupervised import rows as row_utils
from dacli.unsupervised.cleaning import FrameCleaner, find_persistent_hot_pixels
from dacli.unsupervised.moments import MOMENT_NAMES, is_saturated
from dacli.unsupervised.novelty import RowFeatures, detect_beam, extract_features
from dacli.unsupervised.rows import SampleLayout, map_blocks, map_rows, select_even_rows
from dacli.unsupervised.scaling import Scaling, find_constant_columns, fit_robust_scaling, fit_scaling
from dacli.unsupervised.screening import MIN_TRAINING_ROWS
from dacli.unsupervised.settings import Scale

_MAX_DONOR_ROWS = 1000
_PROFILE_MOMENTS = {"intensity": "intensity", "centroid_x": "centroid", "size_x": "size"}


@dataclass(frozen=True, kw_only=True)
class Dataset(Samples):
    """Samples whose `rows` are the usable ones, cleaned and finite. The `labels` are those of all."""

    input_indices: Ints
    """The index of each usable row in the input."""
    layout: SampleLayout
    features: RowFeatures
    cleaner: FrameCleaner | None
    mean: Floats | None = None
    """The mean row. Only a streamed dataset has it."""

    @cached_property
    def moments(self) -> pd.DataFrame:
        """The beam moments of each usable row, in camera pixels or bins. No columns if there is no beam."""
        if (beam := self.features.beam) is None:
            return pd.DataFrame(index=range(len(self.rows)))
        values = self.cleaner.to_camera_pixels(beam) if self.cleaner else beam[:, : len(MOMENT_NAMES)]
        table = pd.DataFrame(values, columns=MOMENT_NAMES)
        return table if self.layout.is_image else table[[*_PROFILE_MOMENTS]].rename(columns=_PROFILE_MOMENTS)

    def select_rows(self, mask: Bools) -> Dataset:
        """Return the dataset in which only the usable rows in `mask` remain usable."""
        if mask.all():
            return self
        rows, indices = row_utils.select_rows(self.rows, np.flatnonzero(mask)), self.input_indices[mask]
        mean = row_utils.compute_mean_row(rows, "Reading frames") if self.is_streamed else None
        return replace(self, rows=rows, input_indices=indices, features=self.features[mask], mean=mean)

    def fit_scaling(self, mode: Scale) -> Scaling:
        values = self.rows[:1] if self.is_streamed else self.values  # A stream is never scaled.
        return fit_scaling(values.astype(float, copy=False), mode, self.layout.names, self.layout.is_image)

    def join_labels(self, results: pd.DataFrame) -> pd.DataFrame:
        """Return the labels and `results` with one row per input row. Unusable rows get empty results."""
        results = results.set_axis(self.input_indices).reindex(self.labels.index)
        labels = self.labels.rename(columns=lambda name: f"input_{name}" if name in results else name)
        return pd.concat([labels, results], axis=1)


@dataclass(frozen=True)
class SourceInput:
    """A source section of a config, and how to load it."""

    settings: FrameSource
    in_memory: InMemory
    section: str = "data"
    jobs: int = 1
    stream_threshold: float = np.inf
    """Stacks with more pixels are streamed."""

    @property
    def data(self) -> Any:
        return self.settings.get_input(self.in_memory, self.section)

    @property
    def cleaning(self) -> CleaningSettings | None:
        """The cleaning settings, or None if they request no step."""
        cleaning = self.settings.clean or CleaningSettings()
        has_dark_frames = f"{self.section}.clean.background" in self.in_memory
        return cleaning if has_dark_frames or cleaning != CleaningSettings() else None

    def open_samples(self, shape_hint: tuple[int, ...] | None = None) -> Samples:
        source = self.settings
        return open_samples(self.data, source.columns, source.labels, source.array, source.shape, shape_hint)


class _MissingPixelError(InputError):
    """A streamed frame is not finite. Only rows in memory can be dropped or imputed."""


def load_training_dataset(source: SourceInput, samples: Samples | None = None) -> Dataset:
    """Load `source`, or its already opened `samples`."""
    samples, cleaning = samples or source.open_samples(), source.cleaning
    cleaner, dark_files = _add_background(_fit_cleaner(samples, cleaning) if cleaning else None, source)
    data = _build_dataset(samples, source, cleaner, None)
    if (count := len(data.rows)) < MIN_TRAINING_ROWS:
        raise InputError(f"A fit needs at least {MIN_TRAINING_ROWS} complete rows; {data.name} has {count}.")
    if find_constant_columns(data.features.coarse if data.is_streamed else data.values).all():
        raise InputError(f"Every column of {data.name} is constant, so there is nothing to fit.")
    return replace(data, files=tuple(dict.fromkeys([*data.files, *dark_files])))


def load_matching_dataset(
    source: SourceInput, layout: SampleLayout, cleaner: FrameCleaner | None, reference_name: str
) -> Dataset:
    """Load rows that must have the `layout` of `reference_name`, and clean them with its `cleaner`."""
    samples = source.open_samples(cleaner.frame_shape if cleaner else layout.shape)
    if samples.is_streamed and layout.names and set(layout.names) <= set(samples.labels):
        samples = reader.split_table(samples.labels, layout.names, (), samples.files)
    if cleaning := source.cleaning:  # Backgrounds drift, so only they can be replaced.
        has_background = cleaner and (cleaner.background is not None or cleaner.subtracts_border)
        if not cleaner or not has_background or cleaning.roi or cleaning.hot_pixels or cleaning.binning > 1:
            raise InputError(
                "New frames are cleaned like the model's training frames. Omit `clean`, or set only "
                "`clean.background`, for a model that subtracts one."
            )
        cleaner = replace(cleaner, background=None, subtracts_border=False)
    cleaner, dark_files = _add_background(cleaner, source)
    if cleaner and samples.shape == cleaner.shape != cleaner.frame_shape:
        note = "The frames have the size of cleaned ones, and were not cleaned again."
        cleaner, samples = None, replace(samples, notes=(*samples.notes, note))
    shape = cleaner.frame_shape if cleaner else layout.shape
    samples = reader.select_features(samples, layout.names, shape, reference_name)
    data = _build_dataset(samples, source, cleaner, layout)
    return replace(data, files=tuple(dict.fromkeys([*data.files, *dark_files])))


def _build_dataset(
    raw: Samples, source: SourceInput, cleaner: FrameCleaner | None, known_layout: SampleLayout | None
) -> Dataset:
    jobs, samples, saturated = source.jobs, raw, None
    if cleaner:
        rows = row_utils.transform_rows(raw.rows, cleaner, prod(cleaner.shape))
        samples = replace(raw, rows=rows, names=(), shape=cleaner.shape)
    can_stream = raw.is_streamed and len(samples.shape) == 2 and not (known_layout and known_layout.ignored)
    if can_stream and prod(samples.rows.shape) > source.stream_threshold:
        try:
            return _build_streamed_dataset(raw, samples, cleaner, known_layout, jobs)
        except _MissingPixelError:
            if prod(samples.rows.shape) > MAX_SAMPLE_VALUES:
                raise
    if cleaner:  # Cleaning hides saturation, so that is tested on the raw frames, in the same pass.
        check_memory_limit(samples.rows.shape, samples.name)
        cleaned, saturated = map_rows(
            lambda block: (cleaner(block), is_saturated(cleaner.crop(block))), raw.rows, "Cleaning", jobs=jobs
        )
        samples = replace(samples, rows=reader.mask_infinities(cleaned).astype(float, copy=False))
    impute = source.settings.missing == "fill"
    samples, indices, layout = _resolve_missing_values(load_samples(samples, jobs), impute, known_layout)
    if known_layout is None:
        sample = select_even_rows(samples.values, 2000)
        is_profile = layout.is_image or fit_robust_scaling(sample, layout.names).is_profile
        layout = detect_beam(replace(layout, is_profile=is_profile), samples.values)
    if cleaner and layout.polarity < 0:  # The polarity was unknown until now. A dip saturates at its minimum.
        saturated = map_rows(lambda x: is_saturated(cleaner.crop(x), -1), raw.rows, "Checking", jobs=jobs)
    saturated = None if saturated is None else saturated[indices]
    features = extract_features(samples.values, layout, saturated, jobs)
    return Dataset(**vars(samples), input_indices=indices, layout=layout, features=features, cleaner=cleaner)


def _build_streamed_dataset(
    raw: Samples, cleaned: Samples, cleaner: FrameCleaner | None, known_layout: SampleLayout | None, jobs: int
) -> Dataset:
    """Compute the mean and the features of all frames in one pass."""
    rows = cleaned.rows
    layout = known_layout or detect_beam(SampleLayout((), cleaned.shape, is_profile=True), rows)

    def summarise_block(raw_block: NDArray[Any]) -> tuple[Floats, RowFeatures]:
        float_type = np.promote_types(raw_block.dtype, np.float32)
        block = cleaner(raw_block) if cleaner else raw_block.astype(float_type, copy=False)
        if not np.isfinite(block_sum := block.sum(axis=0, dtype=float)).all():
            raise _MissingPixelError(
                f"{raw.name} has NaN or infinite pixels, which can be skipped only in a stack that fits in "
                "memory. Replace them, or reduce the frame size with --roi or --binning."
            )
        saturated = is_saturated(cleaner.crop(raw_block), layout.polarity or 1) if cleaner else None
        return block_sum, extract_features(block, layout, saturated)

    check_memory_limit((len(rows), extract_features(rows[:1].astype(float), layout).coarse.size), raw.name)
    total, parts = np.zeros(layout.width), []
    for block_sum, block_features in map_blocks(summarise_block, raw.rows, "Reading frames", jobs):
        total += block_sum
        parts.append(block_features)
    features, indices = RowFeatures.concatenate(parts), np.arange(len(rows))
    data = Dataset(**vars(cleaned), input_indices=indices, layout=layout, features=features, cleaner=cleaner)
    return replace(data, mean=total / len(rows))


def _fit_cleaner(frames: Samples, cleaning: CleaningSettings) -> FrameCleaner:
    if len(frames.shape) != 2:
        raise InputError(
            f"`clean` needs frames, but a sample of {frames.name} has the shape {list(frames.shape)}. "
            "If it is a frame, set `data.shape` to [height, width]."
        )
    height, width = frames.shape
    cleaner = FrameCleaner((height, width), cleaning.roi or (0, height, 0, width), cleaning.binning)
    if not cleaning.hot_pixels:
        return cleaner
    hot_pixels = find_persistent_hot_pixels(cleaner.crop(select_even_rows(frames.rows)))
    return replace(cleaner, hot_pixels=hot_pixels)


def _add_background(
    cleaner: FrameCleaner | None, source: SourceInput
) -> tuple[FrameCleaner | None, tuple[Path, ...]]:
    """Return `cleaner` with the background that `source` requests, and the files of its dark frames."""
    if not cleaner or not (settings := source.cleaning):
        return cleaner, ()
    if settings.background == "border":
        return replace(cleaner, subtracts_border=True), ()
    if isinstance(settings.background, float):
        return replace(cleaner, background=np.array(settings.background, np.float32)), ()
    if (data := source.in_memory.get(f"{source.section}.clean.background")) is None:
        if not (settings.background or settings.background_array):
            return cleaner, ()
        data = [settings.background] if settings.background else source.data
    dark_frames = open_samples(data, array=settings.background_array, shape_hint=cleaner.frame_shape)
    rows = reader.select_features(dark_frames, (), cleaner.frame_shape, "a frame of the data").rows
    background = cleaner.crop(row_utils.compute_mean_row(rows, "Reading dark frames"))[0].astype(np.float32)
    if not np.isfinite(background).all():
        raise InputError(f"The dark frames in {dark_frames.name} have NaN or infinite pixels. Replace them.")
    return replace(cleaner, background=background), dark_frames.files


def _resolve_missing_values(
    samples: Samples, impute: bool, layout: SampleLayout | None
) -> tuple[Samples, Ints, SampleLayout]:
    """Return the complete rows of `samples`, their indices and their layout.

    Without a `layout`, columns that are mostly empty are marked as ignored. Ignored columns are set to zero.
    """
    values, name, notes = samples.values, samples.name, list(samples.notes)
    is_missing = np.isnan(values)
    has_data = ~np.asarray(is_missing.all(axis=1))
    if layout is None:
        sparse_columns = np.flatnonzero(is_missing.sum(axis=0) - (~has_data).sum() > has_data.sum() / 2)
        layout = SampleLayout(samples.names, samples.shape, ignored=tuple(sparse_columns.tolist()))
    if layout.ignored:
        values = np.where(np.isin(np.arange(layout.width), layout.ignored) & has_data[:, None], 0, values)
        notes.append(f"Ignored as mostly empty: {format_list([layout.columns[i] for i in layout.ignored])}.")
        is_missing = np.isnan(values)
    if max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None)) > MAX_MAGNITUDE:
        raise InputError(f"{name} has values beyond ±{MAX_MAGNITUDE:g}. Empty those cells, or rescale them.")
    if impute and (count := is_missing[has_data].sum()):
        values = _impute_values(values, has_data)
        notes.append(f"{count:,} missing values of {name} were filled from the five most similar rows.")
        is_missing = np.isnan(values)
    indices = np.flatnonzero(~is_missing.any(axis=1))
    if len(indices) < len(values):
        row, column = np.unravel_index(is_missing.argmax(), is_missing.shape)
        cause = (
            f"{len(values) - len(indices):,} of the {len(values):,} rows of {name} have an empty, NaN or "
            f"infinite cell, the first in data row {row + 1}, '{layout.columns[column]}'."
        )
        fix = "--set data.missing=fill estimates such cells."
        if len(indices) < max(1, has_data.sum() / 2):
            raise InputError(f"{cause} {fix}")
        notes.append(f"{cause} They were left out and their results are empty. {fix}")
        values = values[indices]
    return replace(samples, rows=values, notes=tuple(notes)), indices, layout


def _impute_values(values: Floats, row_mask: Bools) -> Floats:
    """Fill the NaNs in the rows of `row_mask` from their nearest neighbours after scaling."""
    from sklearn.impute import KNNImputer

    donors = row_utils.subsample_rows(values[row_mask], _MAX_DONOR_ROWS, np.random.default_rng(0))
    if np.isnan(donors).all(axis=0).any():
        return values
    mean = np.nanmean(donors, axis=0)
    divisors = fit_scaling(np.where(np.isnan(donors), mean, donors)).divisors
    estimates = KNNImputer().fit((donors - mean) / divisors).transform((values - mean) / divisors)
    return np.where(np.isnan(values) & row_mask[:, None], estimates * divisors + mean, values)
