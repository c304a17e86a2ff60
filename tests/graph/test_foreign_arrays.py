"""Other libraries' arrays as inputs. These are here because the core's tests run with NumPy alone."""

import numpy as np
import pytest

import kestrel as ks

VALUES = np.array([[1, 0.5, 1], [-2, 8, 0]], np.float32)
NET = ks.Network([3, 4, 2], seed=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_tensor_gives_the_result_of_its_values(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(VALUES.T, dtype=getattr(torch, dtype), requires_grad=True).T
    np.testing.assert_array_equal(NET.predict(tensor), NET.predict(VALUES))


def test_a_frame_with_columns_of_several_types_gives_the_result_of_its_values():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(VALUES).astype({0: "Int64", 1: "float64", 2: "bool"})
    np.testing.assert_array_equal(NET.predict(frame), NET.predict(VALUES))
    frame.iloc[0, 0] = None
    with pytest.raises(TypeError, match="NA"):
        NET.predict(frame)
