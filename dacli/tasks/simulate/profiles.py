"""`task: simulate-profiles`: simulate bunch profiles in four known regimes, and paired beam images."""

import io

import numpy as np
import pandas as pd

from dacli.arrays import Floats, Ints
from dacli.report.builder import Report
from dacli.runs.task import NoData, RunContext, Task, load_nothing
from dacli.simulate.images import simulate_image_pairs
from dacli.simulate.profiles import REGIMES, bunch_profiles
from dacli.tasks.samples.plots import RowAxis, plot_clusters_by_row, plot_gallery
from dacli.tasks.simulate.config import SimulateProfilesConfig
from dacli.unsupervised.rows import SampleLayout

_PEAK_COUNTS = 200  # Of an 8-bit camera.

type SimulatedSamples = tuple[Floats, Ints, Ints, Ints]
"""The profiles, their regimes, and the upstream and downstream images."""


def simulate_samples(config: SimulateProfilesConfig, data: NoData, context: RunContext) -> SimulatedSamples:
    settings = config.simulation
    profile_rng, image_rng = np.random.default_rng(config.random_state).spawn(2)
    profiles, regimes = bunch_profiles(settings.frames, settings.bins, settings.noise, profile_rng)
    shot_count = settings.pairs + 2 * settings.unpaired
    images = simulate_image_pairs(shot_count, settings.pixels, settings.noise, image_rng)
    upstream, downstream = (np.round(_PEAK_COUNTS * stack).clip(max=255).astype(np.uint8) for stack in images)
    return profiles, regimes, upstream, downstream


def build_samples_report(config: SimulateProfilesConfig, samples: SimulatedSamples) -> Report:
    profiles, regimes, upstream, downstream = samples
    settings, pairs, unpaired = config.simulation, config.simulation.pairs, config.simulation.unpaired
    report = Report(
        f"profiles.csv has {settings.frames:,} simulated bunch profiles, and regimes.csv their regimes.\n"
        f"images.npz has {pairs:,} pairs of beam images, and {unpaired:,} unpaired ones from each screen."
    )
    report.add_metrics(frames=settings.frames, bins=settings.bins, pairs=pairs, unpaired=unpaired)

    caption = f"The profiles and their true regimes, from 0: {', '.join(REGIMES)}."
    axis = RowAxis(np.arange(settings.frames), "frame")
    report.add_plot("profiles", caption, plot_clusters_by_row, regimes, axis, profiles)
    count = min(pairs, 6)
    inputs, outputs = (images[:count].reshape(count, -1).astype(float) for images in (upstream, downstream))
    versions, titles = {"input": inputs, "output": outputs}, [f"pair {index + 1}" for index in range(count)]
    layout = SampleLayout((), upstream.shape[1:], is_profile=True)
    caption = "The beam before and after the line."
    report.add_plot("images", caption, plot_gallery, versions, titles, layout, inputs, "Image pairs")

    table = pd.DataFrame(profiles.round(3)).add_prefix("bin").reset_index(names="frame")
    report.add_file("profiles.csv", table)
    report.add_file("regimes.csv", table[["frame"]].assign(regime=np.take(REGIMES, regimes)))
    arrays = {"inputs": upstream[:pairs], "outputs": downstream[:pairs]}
    arrays |= {"unpaired_inputs": upstream[pairs:-unpaired], "unpaired_outputs": downstream[-unpaired:]}
    np.savez_compressed(archive := io.BytesIO(), allow_pickle=False, **arrays)
    report.add_file("images.npz", archive.getvalue())
    return report


TASK = Task(load_nothing, simulate_samples, build_samples_report)
