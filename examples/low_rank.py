"""Rebuild a picture from its first few principal components."""

import numpy as np
from figures import new_figure, save

import jaxfilter as jf

across, down = np.meshgrid(np.linspace(-1, 1, 120), np.linspace(-1, 1, 160))
radius, angle = np.hypot(across, down), np.arctan2(down, across)
picture = np.exp(-2 * radius**2) * np.cos(14 * radius - 3 * angle) + (abs(across + down) < 0.1) / 2

figure, panels = new_figure(5)
figure.set_size_inches(10, 2.8)
for rank, axes in zip([1, 5, 20], panels, strict=False):
    found = jf.pca(picture, rank)
    print(f"rank {rank:2}: {found.squared_error(picture).sum() ** 0.5:5.1f} from the original")
    axes.imshow(found.reconstruct(picture), vmin=-1, vmax=1.5)
    axes.set(title=f"rank {rank}", xticks=[], yticks=[])
panels[3].imshow(picture, vmin=-1, vmax=1.5)
panels[3].set(title="original", xticks=[], yticks=[])
jf.plot.explained_variance(found, axes=panels[4])
save(figure, "low_rank.png")
