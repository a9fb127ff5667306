"""Random numbers as a hash of a key. The arithmetic is exact, so both implementations give the same bits."""

import math

import taichi as ti


@ti.func
def scramble(key):
    bits = ti.cast(key, ti.u32)
    for _ in ti.static(range(3)):
        bits = (bits ^ (bits >> 15)) * ti.u32(739982445) + ti.u32(1)
    return bits ^ (bits >> 16)


@ti.func
def mix(key, indices):
    bits = ti.cast(key, ti.u32)
    for k in ti.static(range(indices.n)):
        bits = scramble(bits) + ti.cast(indices[k], ti.u32)
    return bits


@ti.func
def uniform(key):
    return ti.cast(scramble(key) >> 8, float) * 2.0**-24


@ti.func
def normal(key):
    return ti.sqrt(-2 * ti.log(1 - uniform(key))) * ti.cos(math.tau * uniform(scramble(key)))
