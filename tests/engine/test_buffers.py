import pytest

from ckpttool.engine.buffers import page_aligned


@pytest.mark.parametrize("size", [1, 4096, 2 << 20])
def test_a_buffer_starts_on_a_page(size):
    buffer = page_aligned(size)
    assert (len(buffer), buffer.ctypes.data % 4096) == (size, 0)
