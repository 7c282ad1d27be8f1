# cython: language_level=3, boundscheck=False, wraparound=False
"""Gathers images of bytes, and turns them into floats by a table, in one pass."""

from libc.stdint cimport int64_t, uint8_t


def look_up(
    const uint8_t[:, :, ::1] images,
    const int64_t[::1] rows,
    const float[:, ::1] table,
    float[:, :, ::1] out,
):
    """out[n, channel, pixel] = table[channel, images[rows[n], pixel, channel]]"""
    cdef Py_ssize_t n, channel, pixel, pixels = images.shape[1], channels = images.shape[2]
    cdef const uint8_t* source
    cdef const float* values
    cdef float* target
    if (
        (table.shape[0], table.shape[1]) != (channels, 256)
        or (out.shape[0], out.shape[1], out.shape[2]) != (rows.shape[0], channels, pixels)
    ):
        raise ValueError("The table or the output does not fit the images.")
    for n in range(rows.shape[0]):
        if not 0 <= rows[n] < images.shape[0]:
            raise IndexError(rows[n])
    with nogil:
        for n in range(rows.shape[0]):
            for channel in range(channels):
                source, values = &images[rows[n], 0, channel], &table[channel, 0]
                target = &out[n, channel, 0]
                for pixel in range(pixels):
                    target[pixel] = values[source[pixel * channels]]
