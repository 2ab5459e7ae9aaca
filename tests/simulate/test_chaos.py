import numpy as np
from scipy.integrate import solve_ivp

from dacli.simulate.chaos import lorenz, mackey_glass, narma10


def test_lorenz_follows_an_independent_integrator():
    series = lorenz(6)

    def compute_derivative(_, u):
        return [10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 * u[2] / 3]

    exact = solve_ivp(
        compute_derivative, (0, 0.5), series[0], t_eval=np.arange(6) / 10, rtol=1e-11, atol=1e-11
    )
    np.testing.assert_allclose(series, exact.y.T, atol=1e-3)


def test_mackey_glass_obeys_its_delay_equation():
    y = mackey_glass(500)[:, 0]
    slope = 0.2 * y[:-17] / (1 + y[:-17] ** 10) - 0.1 * y[17:]
    np.testing.assert_allclose(np.diff(y[17:]), (slope[1:] + slope[:-1]) / 2, atol=2e-3)
    assert 0.2 < y.std() < 0.25


def test_the_random_state_determines_the_trajectory():
    for system in (lorenz, mackey_glass):
        np.testing.assert_array_equal(system(20, 1), system(30, 1)[:20])
        assert not np.allclose(system(20, 1), system(20, 2))


def test_narma10_follows_its_recurrence():
    inputs, outputs = narma10(30).T
    expected = 0.3 * outputs[19] + 0.05 * outputs[19] * outputs[10:20].sum() + 1.5 * inputs[11] * inputs[20]
    np.testing.assert_allclose(outputs[20], expected + 0.1)
