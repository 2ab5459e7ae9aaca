"""Short Xsuite lines with drawn parameters, one factory for each kind of element."""

import warnings
from functools import partial

import numpy as np
import xfields as xf
import xtrack as xt

REFERENCE = {"p0c": 2e9, "mass0": xt.PROTON_MASS_EV, "q0": -2}
"""Slow and doubly charged, so that a wrong power of β0 or of the charge shows."""
PARTICLE_SCALES = np.array([5e-3, 2e-3, 5e-3, 2e-3, 0.1, 5e-3])


class Sampler:
    """Draws parameters through `draw_integer(low, high)`. They are often 0, and never tiny."""

    def __init__(self, draw_integer):
        self.draw_integer = draw_integer

    def draw_signed(self, scale):
        return scale * self.draw_integer(-1000, 1000) / 1000 * bool(self.draw_integer(0, 5))

    def draw_positive(self, scale):
        return scale * self.draw_integer(200, 1000) / 1000

    def draw_choice(self, *choices):
        return choices[self.draw_integer(0, len(choices) - 1)]

    def draw_keywords(self, scale, *names):
        return {name: self.draw_signed(scale) for name in names}

    def draw_strengths(self, max_order=6):
        orders = range(self.draw_integer(0, max_order) + 1)
        return [self.draw_signed(1e-3 * 100.0**order) for order in orders]

    def draw_field_errors(self):
        relative = {
            f"{name}_rel": [1e-2 * value for value in self.draw_strengths(3)] for name in ("knl", "ksl")
        }
        return {"knl": self.draw_strengths(), "ksl": self.draw_strengths()} | relative

    def draw_misalignment(self, can_rotate=True):
        keywords = self.draw_choice({}, self.draw_keywords(2e-3, "shift_x", "shift_y"))
        keywords |= self.draw_choice({}, self.draw_keywords(2, "rot_s_rad"))
        names = ["shift_s", *(["rot_x_rad", "rot_y_rad", "rot_s_rad_no_frame"] if can_rotate else [])]
        spatial = self.draw_keywords(5e-3, *names) | self.draw_keywords(1, "rot_shift_anchor")
        return keywords | self.draw_choice({}, spatial)


def build_line(*elements):
    return xt.Line(elements=list(elements), particle_ref=xt.Particles(**REFERENCE))


def build_sliced_line(element, slice_count=2, mode="thin"):
    line = build_line(element)
    line.slice_thick_elements([xt.Strategy(xt.Teapot(slice_count, mode=mode))])
    return line


def draw_drift(element_type, sampler):
    model = (
        {}
        if element_type is xt.DriftExact
        else {"model": sampler.draw_choice("expanded", "exact", "adaptive")}
    )
    misalignment = sampler.draw_misalignment() if element_type is xt.Device else {}
    return element_type(length=sampler.draw_positive(3), **model, **misalignment)


def draw_multipole(sampler):
    geometry = {"length": sampler.draw_choice(0, 1.5), "hxl": sampler.draw_signed(0.05)}
    errors = sampler.draw_field_errors() | {
        "knl": sampler.draw_strengths(14),
        "main_is_skew": sampler.draw_choice(0, 1),
    }
    return build_line(xt.Multipole(**geometry, **errors, **sampler.draw_misalignment()))


def draw_linear_kicks(sampler):
    """The kicks that have maps of their own, adjacent or apart."""
    angle = sampler.draw_signed(0.05)
    kicks = [
        xt.Multipole(knl=[angle + sampler.draw_signed(1e-3)], hxl=angle, length=1),
        xt.Multipole(knl=[0, sampler.draw_signed(0.2)]),
        xt.SimpleThinBend(knl=[angle], hxl=sampler.draw_signed(0.05), length=sampler.draw_choice(0, 2)),
        xt.SimpleThinQuadrupole(knl=[0, sampler.draw_signed(0.2)]),
        xt.Multipole(knl=[0, 0, sampler.draw_signed(5)]),
        xt.Marker(),
    ]
    return build_line(
        *(item for kick in kicks for item in (kick, xt.Drift(length=sampler.draw_choice(1, 0))))
    )


def draw_faces(sampler, has_angles):
    keywords = {}
    for side in "entry", "exit":
        model = sampler.draw_choice("full", "suppressed", *(["linear", "dipole-only"] if has_angles else []))
        keywords |= {
            f"edge_{side}_active": sampler.draw_choice(True, True, False),
            f"edge_{side}_model": model,
        }
        keywords |= {f"edge_{side}_fint": sampler.draw_choice(0.5, 0), f"edge_{side}_hgap": 0.03}
        keywords |= sampler.draw_keywords(0.1, f"edge_{side}_qint1", f"edge_{side}_qint2")
        if has_angles:
            keywords |= sampler.draw_keywords(0.2, f"edge_{side}_angle", f"edge_{side}_angle_fdown")
    return keywords


def draw_sliced_bend(element_type, sampler):
    keywords = {"angle": sampler.draw_choice(1, -1, 0) * sampler.draw_positive(0.1)}
    keywords |= {
        "k0": keywords["angle"] / 2 + sampler.draw_signed(1e-3),
        **sampler.draw_keywords(0.2, "k1", "k2"),
    }
    if element_type is xt.RBend:
        keywords |= {"length_straight": 2, "rbend_model": sampler.draw_choice("straight-body", "curved-body")}
        keywords |= {"rbend_angle_diff": keywords["angle"] * sampler.draw_signed(0.5)}
        keywords |= {"rbend_shift": sampler.draw_signed(1e-2)}
        keywords |= {"rbend_compensate_sagitta": sampler.draw_choice(True, False)}
    else:
        keywords |= {"length": 2}
    # Xsuite loses every particle in a thin slice of a rotated bend.
    keywords |= sampler.draw_field_errors() | sampler.draw_misalignment(can_rotate=False)
    return build_sliced_line(element_type(**keywords, **draw_faces(sampler, has_angles=True)))


def draw_sliced_magnet(element_type, order, sampler):
    keywords = (
        sampler.draw_keywords(0.2 * 30.0 ** (order - 1), f"k{order}", f"k{order}s")
        if order
        else {"isthick": 1}
    )
    keywords |= (
        sampler.draw_field_errors() | sampler.draw_misalignment() | draw_faces(sampler, has_angles=False)
    )
    return build_sliced_line(element_type(length=1, main_is_skew=sampler.draw_choice(0, 1), **keywords))


def draw_zero_length_magnet(element_type, order, sampler):
    keywords = sampler.draw_keywords(0.2, f"k{order}") if order else {"isthick": True}
    return build_line(element_type(length=0, **keywords, **sampler.draw_field_errors()))


def draw_solenoid(build, sampler):
    keywords = sampler.draw_keywords(0.3, "ks") | sampler.draw_keywords(1e-3, "x0", "y0")
    return build(xt.UniformSolenoid(length=2, **keywords, **sampler.draw_misalignment()))


def draw_dipole_edge(sampler):
    keywords = sampler.draw_keywords(0.2, "k", "e1", "e1_fd") | {
        "fint": sampler.draw_choice(0.5, 0),
        "hgap": 0.03,
    }
    keywords |= {
        "model": sampler.draw_choice("full", "linear", "suppressed"),
        "side": sampler.draw_choice("entry", "exit"),
    }
    return build_line(xt.DipoleEdge(**keywords, **sampler.draw_misalignment()))


def draw_multipole_edge(sampler):
    kn, ks = ([sampler.draw_signed(10.0**order) for order in range(4)] for _ in range(2))
    return build_line(xt.MultipoleEdge(kn=kn, ks=ks, order=3, is_exit=sampler.draw_choice(False, True)))


def draw_cavity(element_type, sampler):
    keywords = {
        "frequency": sampler.draw_positive(4e8),
        "phase": sampler.draw_signed(3),
        "lag": sampler.draw_signed(180),
    }
    if element_type is xt.Cavity:
        keywords |= {
            "voltage": sampler.draw_signed(2e6),
        } | sampler.draw_choice({}, {"frequency": 0, "harmonic": 3})
    else:
        keywords |= {"crab_voltage": sampler.draw_signed(2e6)}
    keywords |= {"length": sampler.draw_choice(1, 0), "num_kicks": sampler.draw_integer(0, 3)}
    keywords |= {
        "model": sampler.draw_choice("adaptive", "drift-kick-drift-exact", "drift-kick-drift-expanded")
    }
    return element_type(**keywords, **sampler.draw_misalignment())


def draw_sliced_cavity(element_type, mode, sampler):
    cavity = draw_cavity(element_type, sampler)
    cavity.length = 1
    return build_sliced_line(cavity, mode=mode)


def draw_rf_multipole(sampler):
    keywords = {
        name: [sampler.draw_signed(1e-3 * 100.0**order) for order in range(4)] for name in ("knl", "ksl")
    }
    for name, scale in {"phase_n": 3, "phase_s": 3, "pn": 180, "ps": 180}.items():
        keywords[name] = [sampler.draw_signed(scale) for _ in range(4)]
    keywords |= sampler.draw_keywords(1e6, "voltage") | sampler.draw_keywords(3, "phase")
    frequency = sampler.draw_choice(2e8, 0)
    return build_line(xt.RFMultipole(frequency=frequency, **keywords, **sampler.draw_misalignment()))


def draw_frame_changes(sampler):
    return build_line(
        xt.Translation(**sampler.draw_keywords(1e-2, "shift_x", "shift_y", "shift_s")),
        xt.Rotation(
            **sampler.draw_keywords(0.2, "rot_x_rad", "rot_y_rad", "rot_s_rad"),
            seq=sampler.draw_choice("yxs", "sxy", "xsy"),
        ),
        xt.TimeDelay(shift_zeta=sampler.draw_signed(0.1)),
        xt.XYShift(**sampler.draw_keywords(1e-2, "dx", "dy")),
        xt.SRotation(angle=sampler.draw_signed(180)),
        xt.XRotation(angle=sampler.draw_signed(10)),
        xt.YRotation(angle=sampler.draw_signed(10)),
        xt.ZetaShift(dzeta=sampler.draw_signed(0.1)),
    )


def draw_misalignment_element(sampler):
    keywords = sampler.draw_keywords(1e-2, "dx", "dy", "ds", "theta", "phi", "psi")
    keywords |= sampler.draw_keywords(1, "anchor", "tilt") | {"is_exit": sampler.draw_choice(False, True)}
    geometry = {"length": sampler.draw_choice(2, 0), "angle": sampler.draw_choice(0.2, 0), "h": 0.1}
    return build_line(xt.Misalignment(**keywords, **geometry))


def draw_aperture(element_type, sampler):
    size = partial(sampler.draw_positive, 1e-2)
    rectangle = {"min_x": -size() - 2e-3, "max_x": size(), "min_y": -size() - 2e-3, "max_y": size()}
    angles = np.linspace(0, 2 * np.pi, 7, endpoint=False)
    vertices = np.array([size() for _ in angles]) * np.exp(1j * angles)
    keywords = {
        xt.LimitRect: rectangle,
        xt.LimitEllipse: {"a": size(), "b": size()},
        xt.LimitRectEllipse: {"max_x": size(), "max_y": size(), "a": size(), "b": size()},
        xt.LimitRacetrack: rectangle | {"a": 3e-3, "b": 2e-3},
        xt.LimitPolygon: {"x_vertices": vertices.real.copy(), "y_vertices": vertices.imag.copy()},
        xt.LongitudinalLimitRect: {
            "min_zeta": -0.1,
            "max_zeta": 10 * size(),
            "min_pzeta": -size(),
            "max_pzeta": 5e-3,
        },
    }[element_type]
    aperture = element_type(**keywords, **sampler.draw_misalignment())
    drifts = [xt.Drift(length=sampler.draw_signed(1)) for _ in range(3)]
    return build_line(*(item for drift in drifts for item in (drift, aperture)))


def draw_beam_beam_2d(sampler):
    variance = sampler.draw_positive(3e-3) ** 2
    other_variance = sampler.draw_choice(sampler.draw_positive(3e-3) ** 2, variance, variance / 400)
    keywords = sampler.draw_keywords(2e-2, "other_beam_shift_x", "other_beam_shift_y")
    keywords |= sampler.draw_keywords(
        1e-4, "ref_shift_x", "ref_shift_y", "post_subtract_px", "post_subtract_py"
    )
    return build_line(
        xf.BeamBeamBiGaussian2D(
            other_beam_q0=1,
            other_beam_beta0=0.8,
            other_beam_num_particles=1e12,
            other_beam_Sigma_11=variance,
            other_beam_Sigma_33=other_variance,
            scale_strength=sampler.draw_choice(1, 0.5, 0),
            **keywords,
        )
    )


def draw_beam_beam_3d(sampler):
    moments = {11: 4e-6, 12: sampler.draw_signed(1e-6), 22: 2e-6, 13: 0, 14: 0, 23: 0, 24: 0}
    moments |= {33: moments[11], 34: moments[12], 44: moments[22]}
    if sampler.draw_choice(True, True, False):
        moments |= {
            33: sampler.draw_positive(9e-6),
            34: sampler.draw_signed(3e-7),
            44: sampler.draw_positive(3e-6),
        }
        moments |= sampler.draw_choice(
            {}, {13: 3e-7} | {key: sampler.draw_signed(1e-7) for key in (14, 23, 24)}
        )
    coordinates = "x", "px", "y", "py", "zeta", "pzeta"
    shifts = [
        f"{kind}_{name}"
        for kind in ("ref_shift", "other_beam_shift", "post_subtract")
        for name in coordinates
    ]
    return build_line(
        xf.BeamBeamBiGaussian3D(
            phi=sampler.draw_signed(0.05),
            alpha=sampler.draw_signed(3),
            other_beam_q0=1,
            scale_strength=sampler.draw_choice(1, 0.5),
            slices_other_beam_num_particles=[4e11, sampler.draw_choice(3e11, 0), 2e11],
            slices_other_beam_zeta_center=[0.1, 0, -0.1],
            slices_other_beam_x_center=[sampler.draw_signed(1e-3), 0, 0],
            slices_other_beam_py_center=[sampler.draw_signed(1e-3), 0, 0],
            **{f"slices_other_beam_Sigma_{key}": value for key, value in moments.items()},
            **sampler.draw_keywords(1e-3, *shifts),
        )
    )


APERTURES = (
    xt.LimitRect,
    xt.LimitEllipse,
    xt.LimitRectEllipse,
    xt.LimitRacetrack,
    xt.LimitPolygon,
    xt.LongitudinalLimitRect,
)
_FACTORIES = {
    "multipole": draw_multipole,
    "linear kicks": draw_linear_kicks,
    "sliced Bend": partial(draw_sliced_bend, xt.Bend),
    "sliced RBend": partial(draw_sliced_bend, xt.RBend),
    "solenoid": partial(draw_solenoid, build_line),
    "sliced solenoid": partial(draw_solenoid, partial(build_sliced_line, mode="thick")),
    "dipole edge": draw_dipole_edge,
    "multipole edge": draw_multipole_edge,
    "RF multipole": draw_rf_multipole,
    "frame changes": draw_frame_changes,
    "misalignment": draw_misalignment_element,
    "beam-beam 2D": draw_beam_beam_2d,
    "beam-beam 3D": draw_beam_beam_3d,
}
for order, kind in enumerate((xt.Multipole, xt.Quadrupole, xt.Sextupole, xt.Octupole)):
    _FACTORIES[f"sliced {kind.__name__}"] = partial(draw_sliced_magnet, kind, order)
    _FACTORIES[f"{kind.__name__} of length 0"] = partial(draw_zero_length_magnet, kind, order)
for kind in xt.Drift, xt.DriftExact, xt.Device:

    def draw_drifts(sampler, kind=kind):
        line = build_line(draw_drift(kind, sampler), draw_drift(kind, sampler))
        line.cut_at_s([0.1])
        return line

    _FACTORIES[kind.__name__] = draw_drifts
for kind in xt.Cavity, xt.CrabCavity:
    _FACTORIES[kind.__name__] = lambda sampler, kind=kind: build_line(
        xt.Drift(length=5), draw_cavity(kind, sampler)
    )
    for mode in "thin", "thick":
        _FACTORIES[f"{mode} slices of {kind.__name__}"] = partial(draw_sliced_cavity, kind, mode)
for kind in APERTURES:
    _FACTORIES[kind.__name__] = partial(draw_aperture, kind)

KINDS = list(_FACTORIES)


def draw_line(kind, draw_integer):
    with (
        xt.settings.override(print_mode="suppress"),
        warnings.catch_warnings(action="ignore", category=FutureWarning),
    ):
        line = _FACTORIES[kind](Sampler(draw_integer))
        line.build_tracker()
    return line


def generate_line(kind, seed):
    generator = np.random.default_rng(seed)
    return draw_line(kind, lambda low, high: int(generator.integers(low, high, endpoint=True)))


def generate_particles(count, seed=0):
    return PARTICLE_SCALES * np.random.default_rng(seed).normal(size=(count, 6)).clip(-2, 2)
