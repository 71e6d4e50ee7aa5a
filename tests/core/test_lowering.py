import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from copt.core import lowering


def test_erfinv_agrees_with_scipy_out_to_the_edges():
    edge = 1 - np.logspace(-7, 0, 2000)
    x = np.concatenate((edge, -edge, np.linspace(-0.999, 0.999, 2001))).astype(np.float32)
    np.testing.assert_allclose(lowering.erfinv(torch.tensor(x)), special.erfinv(x.astype(float)), rtol=1e-6)


@given(st.integers(0, 1000), st.floats(-100, 100), st.booleans())
def test_layer_norm_agrees_with_torch(seed, offset, affine):
    generator = torch.Generator().manual_seed(seed)
    x = offset + torch.randn(2, 3, 16, generator=generator)
    scale, shift = torch.randn(2, 16, generator=generator) if affine else (None, None)
    ours, theirs = (form(x, [16], scale, shift, 1e-5) for form in (lowering.layer_norm, torch.native_layer_norm))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
