"""The kinds of fault of a channel (one plane of one monitor), and the findings that report them."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

import numpy as np
import pandas as pd

from dacli.arrays import Bools, Floats

MAX_SCORE = 1000.0
"""The cap on all scores, and the score of a fault that needs no statistical test."""


class Fault(StrEnum):
    """In order of priority for kicks: a cause precedes its symptoms. The last two occur only in archives."""

    KNOWN_BAD = "known bad"
    NAN = "NaN readings"
    FLAT = "flat"
    SWAPPED_PLANES = "swapped planes"
    DROPOUTS = "dropouts"
    CLIPPED = "clipped"
    FROZEN = "frozen"
    SWAPPED = "swapped with"
    POLARITY = "reversed polarity"
    EARLY = "a turn early"
    LATE = "a turn late"
    ROLLED = "rolled"
    SPURIOUS_LINE = "own line"
    DRIFT = "drift"
    SPIKES = "spikes or jumps"
    WRONG_TUNE = "wrong tune"
    NO_BEAM = "no beam signal"
    GAIN_DRIFT = "gain drift"
    WRONG_PHASE = "wrong phase"
    GAIN = "gain"
    NOISY = "noisy"
    OUTLIER = "outlier"
    ORBIT_STEP = "step"
    ORBIT_SPIKES = "spikes"


READOUT_FAULTS = (Fault.KNOWN_BAD, Fault.NAN, Fault.FLAT, Fault.DROPOUTS, Fault.FROZEN)
"""Detectable in the raw readings."""
PHASE_FAULTS = (Fault.POLARITY, Fault.EARLY, Fault.LATE, Fault.WRONG_PHASE, Fault.SWAPPED)
"""Detectable only with an optics model."""
CALIBRATION_FAULTS = (Fault.GAIN, Fault.ROLLED, Fault.SWAPPED_PLANES)
"""Detectable only with an optics model or the other plane."""
ADDITIVE_FAULTS = (Fault.SPURIOUS_LINE, Fault.DRIFT, Fault.SPIKES, Fault.NOISY)
"""These leave a channel's betatron line unchanged."""
COMPARATIVE_FAULTS = (*ADDITIVE_FAULTS, Fault.WRONG_TUNE, Fault.NO_BEAM, Fault.GAIN_DRIFT)
"""Defined only against the other monitors, which may be the faulty ones if a large group has the fault."""
POOLABLE_FAULTS = (Fault.ROLLED, *ADDITIVE_FAULTS, Fault.WRONG_TUNE, Fault.GAIN)
"""These can have any magnitude and persist from kick to kick, so their scores are pooled."""


def format_fault(fault: str) -> str:
    """Return the name of `fault` for use without a swapped BPM's partner."""
    return "swapped" if fault == Fault.SWAPPED else fault


@dataclass(frozen=True)
class Repair:
    """The true reading on turn t is `sign` times that of `monitor` and `plane` on turn t + `delay`."""

    monitor: str
    plane: str
    sign: int = 1
    delay: int = 0


@dataclass(frozen=True)
class Finding:
    """The result of one test of one channel of a kick or an orbit archive."""

    fault: Fault
    score: float
    """1 at the threshold."""
    detail: str
    """The measurement behind the score, as text."""
    repair: Repair | None = None
    frequency: float | None = None
    """The frequency of a spurious line, in cycles per turn."""
    start_sample: int = -1
    """In an archive, the index among the samples with beam at which the fault began, or −1."""
    obstacle: str = ""
    """Why `repair` must not be applied."""

    @property
    def reason(self) -> str:
        """The fault as text, with a swapped monitor's partner or a spurious line's frequency."""
        if self.fault is Fault.SWAPPED and self.repair:
            return f"{self.fault} {self.repair.monitor}"
        return str(self.fault) if self.frequency is None else f"{self.fault} at {self.frequency:.4f}"


KNOWN_BAD_FINDING = Finding(Fault.KNOWN_BAD, MAX_SCORE, "on the list")


@dataclass(frozen=True, eq=False)
class ChannelFindings:
    """The base of both diagnoses. Lists and arrays have an entry for each monitor."""

    findings: list[Finding | None]
    """The failed test with the highest priority, or None for a healthy channel."""
    scores: Floats
    """The highest score of any test."""

    @cached_property
    def faults(self) -> list[Fault | None]:
        return [finding.fault if finding else None for finding in self.findings]

    @cached_property
    def reasons(self) -> list[str]:
        return [finding.reason if finding else "" for finding in self.findings]

    @cached_property
    def details(self) -> list[str]:
        return [finding.detail if finding else "" for finding in self.findings]

    @property
    def faulty(self) -> Bools:
        return np.array([finding is not None for finding in self.findings])

    def build_table(self) -> pd.DataFrame:
        table = pd.DataFrame({"faulty": self.faulty, "fault": [str(fault or "") for fault in self.faults]})
        return table.assign(reason=self.reasons, seen=self.details, score=self.scores)
