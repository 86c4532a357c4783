"""Real logs of a robot and a car, against figures that were computed with filterpy."""

import jax
import numpy as np
import pandas as pd

import jaxfilter as jf
from benchmarks.robot_log import drive, position_rmse, read_log, robot
from tests.helpers import SHARED_DATA, close, needs_shared_data

pytestmark = needs_shared_data


def test_the_robot_by_the_extended_filter(dtype):
    log, tolerance = read_log(SHARED_DATA), 1e-6 if dtype == "float64" else 2e-5
    out = jf.filter(robot(log), log.ys, log.inputs)
    close(position_rmse(out.mean, log.truth), 0.164751, tolerance)
    close(out.log_likelihood, 4500.5818, tolerance / 10)
    reference = pd.read_csv(SHARED_DATA / "mrclam_ekf_reference.csv")
    close(np.c_[out.mean[:, :2], out.std], reference[["x", "y", "sd_x", "sd_y", "sd_theta"]], 2e-5)


def test_the_robot_by_the_unscented_filter():
    log = read_log(SHARED_DATA)
    with jax.enable_x64(False):
        out = jf.filter(robot(log), log.ys, log.inputs, method=jf.Unscented())
    close(position_rmse(np.array(out.mean), log.truth), 0.163551, 2e-6)


def test_the_car():
    table = pd.read_csv(SHARED_DATA / "comma2k19_drive.csv")
    truth = table[["east_true", "north_true", "heading_true"]].to_numpy()
    for sensor, noise, expected in [("phone", 5, 2.076678), ("gps", 1.5, 1.598338)]:
        model = jf.StateSpaceModel(
            jf.Gaussian(truth[0], np.square([1, 1, 0.01])),
            jf.Nonlinear(drive, np.square([0.1, 0.1, 0.001])),
            jf.Linear(np.eye(2, 3), noise**2),
        )
        ys = table[[f"{sensor}_east", f"{sensor}_north"]]
        out = jf.filter(model, ys, table[["speed", "yaw_rate"]])
        close(position_rmse(out.mean, truth), expected, 1e-6)
