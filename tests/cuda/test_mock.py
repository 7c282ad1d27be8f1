"""The mock runs a kernel as a GPU may, so it shows up the faults that we rely on it to show."""

import mxnet as mx
import numpy as np
import pytest

pytestmark = pytest.mark.mock


def run(body, blocks=1, array_on=0):
    source = f'extern "C" __global__ void f(double *out) {{ int t = threadIdx.x; {body} }}'
    out = mx.nd.array(np.zeros(128), mx.gpu(array_on), "float64")
    kernel = mx.rtc.CudaModule(source).get_kernel("f", "double *out")
    kernel.launch([out], mx.gpu(), (blocks, 1, 1), (128, 1, 1))
    return out.asnumpy().tolist()


@pytest.mark.parametrize("barrier", ["__syncthreads();", ""])
def test_warps_meet_only_at_a_barrier(barrier):
    mirrored = run(f"__shared__ int s[128]; s[t] = t; {barrier} out[t] = s[127 - t];")
    assert (mirrored == list(range(128))[::-1]) == bool(barrier)


def test_a_shuffle_stays_within_its_warp():
    body = "int x = t; for (int d = 1; d < 32; d *= 2) x += __shfl_xor_sync(~0u, x, d); out[t] = x;"
    assert run(body) == np.arange(128).reshape(4, 32).sum(axis=1).repeat(32).tolist()


def test_shared_memory_starts_as_garbage_in_every_block():
    body = "__shared__ int s[128]; out[t] += s[t] == 0 || s[t] == 1; s[t] = 1;"
    assert not any(run(body, blocks=3))


def test_blocks_run_in_another_order_each_time():
    orders = {tuple(run("if (!t) out[blockIdx.x] = out[127]++;", blocks=50)) for _ in range(3)}
    assert len(orders) == 3


@pytest.mark.parametrize(
    ("body", "array_on", "fault"),
    [
        ("if (t < 64) __syncthreads();", 0, "same barrier"),
        ("if (t % 2) out[t] = __shfl_xor_sync(~0u, t, 1);", 0, "shuffle waits"),
        ("out[t] = 1;", 1, "not its device's"),
    ],
)
def test_a_faulty_kernel_fails_its_launch(body, array_on, fault, capfd):
    with pytest.raises(mx.MXNetError, match="launch failure"):
        run(body, array_on=array_on)
    assert fault in capfd.readouterr().err
