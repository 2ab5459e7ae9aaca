import numpy as np
import pytest

from dacli.bpm.diagnosis import diagnose
from dacli.bpm.kick import Kick
from dacli.bpm.verdicts import PooledVerdict, apply_detector, pool_diagnoses
from dacli.unsupervised.settings import OUTLIER_METHODS, Detector

NAMES = [f"M{row}" for row in range(100)]


@pytest.fixture(scope="module")
def diagnoses(make_readings):
    """Return the diagnoses of a healthy kick, and of the same with four faults."""
    readings = make_readings(100)
    readings[0], readings[1, 5] = 2, np.nan
    readings[[2, 3]] += np.random.default_rng(0).normal(0, 1, (2, 400))
    return [diagnose(Kick(NAMES, values)) for values in (make_readings(100), readings)]


@pytest.mark.parametrize("method", OUTLIER_METHODS)
def test_each_method_sets_a_threshold_and_flags_readout_faults(diagnoses, method):
    healthy, detected = (apply_detector(diagnosis, Detector(method=method)) for diagnosis in diagnoses)
    assert healthy.faulty.sum() <= 1
    assert detected.reasons[:4] == ["flat", "NaN readings", "noisy", "noisy"]
    assert detected.faulty.sum() <= 5


def test_dbscan_rarely_flags_small_healthy_rings(make_readings):
    diagnoses = [diagnose(Kick(NAMES[:30], make_readings(30, seed=seed))) for seed in range(12)]
    assert (
        sum(apply_detector(diagnosis, Detector(method="dbscan")).faulty.sum() for diagnosis in diagnoses) <= 1
    )


@pytest.mark.parametrize("method", ["auto", "knn"])
def test_contamination_excludes_readout_faults(make_readings, method):
    readings = make_readings(100)
    readings[:20] = 1
    diagnosis = diagnose(Kick(NAMES, readings))
    counts = [
        apply_detector(diagnosis, Detector(method=method, contamination=c)).faulty.sum() for c in (0, 0.1)
    ]
    assert counts == [20, 28]


def test_pooling_detects_weak_faults_and_sorts_intermittent_first(ring):
    diagnoses = []
    for kick in range(12):
        rng, readings = np.random.default_rng(kick), ring.make_readings(kick, noise=0.02, gain_sigma=0.005)
        readings[0, 5] *= 1.06
        readings[1, 15] += 0.025 * np.cos(2.5 * np.arange(256) + kick)
        readings[0, 25] += rng.normal(0, 0.053, 256)
        readings[1, 35] *= 1.1
        readings[0, 45] += rng.normal(0, 0.035, 256)  # Twice the noise, as some healthy monitors have.
        readings[0, 55] += rng.normal(0, 0.2, 256) * (kick % 3 == 0)
        readings[1, 65] = 1
        diagnoses += ring.diagnose_readings(readings, file=str(kick))
    table = pool_diagnoses(diagnoses).set_index("bpm")
    assert len(table) == 160
    faulty = table[table["verdict"] != PooledVerdict.HEALTHY]
    assert faulty["verdict"].tolist() == ["intermittent", *["always"] * 5]
    assert faulty["reasons"].to_dict() == {
        "M55": "noisy",
        "M65": "flat",
        "M35": "gain",
        "M5": "gain (all kicks together)",
        "M25": "noisy (all kicks together)",
        "M15": "own line (all kicks together)",
    }
    assert faulty.loc[["M55", "M65", "M5"], "failed"].tolist() == [4, 12, 0]
    assert 0 < faulty.loc["M35", "failed"] < 12
