"""What the examples share: a figure, and where to write it."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

parser = argparse.ArgumentParser(description="Run a jaxfilter example and draw its figure.")
parser.add_argument("--plot", type=Path, help="where to write the figure")


def new_figure(columns: int = 1) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(8, 4), layout="constrained")
    return figure, figure.subplots(1, columns, squeeze=False)[0]


def save(figure: Figure, name: str) -> None:
    path = parser.parse_args().plot or Path(name)
    figure.savefig(path, dpi=120)
    print(f"wrote {path}")
