import numpy as np
import pytest
from matplotlib.colors import to_rgb
from scipy.spatial.distance import pdist

from copt_service.reports.figures.style import METHODS, OTHER_COLOURS, styles
from copt_service.reports.groups import Variant

# Machado, Oliveira and Fernandes (2009), full severity, on linear RGB.
VISIONS = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def looks(*names):
    return {variant.label: style for variant, style in styles(Variant(name, name) for name in names).items()}


@pytest.mark.parametrize("vision", VISIONS)
def test_colours_stay_apart_for_colour_blind_readers(vision):
    rgb = np.array([to_rgb(colour) for colour in {colour for colour, _ in METHODS.values()} | set(OTHER_COLOURS)])
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    xyz = (linear @ np.transpose(VISIONS[vision])).clip(0, 1) @ XYZ.T / XYZ.sum(1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116).T
    assert pdist(np.c_[116 * y, 500 * (x - y), 200 * (y - z)]).min() > 15


def test_a_colour_stays_with_its_method_and_no_two_methods_look_alike():
    names = [*METHODS, *(f"{name}-paper" for name in METHODS), *(f"mine-{n}" for n in range(30))]
    together = looks(*names)
    assert [together[name].colour for name in names] == [looks(name)[name].colour for name in names]
    assert len({(style.colour, style.marker, style.hollow) for style in together.values()}) == len(names)
    assert together["dac-paper"].colour == together["dac"].colour
