"""A tile-based rasteriser of Gaussians and its hand-written backward kernel, against the same sums in PyTorch."""

import numpy as np
import pytest
import torch
from support import assert_values, field_of, integers_of, uniform

import pullback.taichi as ti

block, warp = ti.simt.block, ti.simt.warp
TILE, WIDTH, HEIGHT, COUNT = 8, 20, 13, 90
AREA, ACROSS, DOWN = TILE * TILE, -(-WIDTH // TILE), -(-HEIGHT // TILE)
ALL, FAINT, OPAQUE = 0xFFFFFFFF, 1 / 255, 1e-2
# A splat is x, y, sharpness, opacity and brightness.
Splat = ti.types.vector(5, ti.f32)


@ti.func
def pixel_of(tile, thread):
    return ti.Vector([tile % ACROSS * TILE + thread % TILE, tile // ACROSS * TILE + thread // TILE])


@ti.func
def add_over_warp(target: ti.template(), value):
    for k in ti.static(range(value.n)):
        total = value[k]
        for level in ti.static(range(5)):
            total += warp.shfl_down_f32(ALL, total, 16 >> level)
        if block.thread_idx() % 32 == 0:
            target[k] += total


@ti.data_oriented
class Rasteriser:
    def __init__(self, splats, weights):
        self.splats = Splat.field(COUNT, needs_grad=True)
        self.splats.from_numpy(splats)
        # Each tile has the splats that may reach it, nearest first.
        centres = (np.stack(np.divmod(np.arange(ACROSS * DOWN), ACROSS)[::-1], 1) + 0.5) * TILE
        reach = np.sqrt(-np.log(FAINT) / splats[:, 2]) + TILE / 2 + 1
        near = np.abs(centres[:, None] - splats[:, :2]).max(2) < reach
        assert near.sum(1).min() < AREA < near.sum(1).max()
        self.listed, self.starts = integers_of(np.nonzero(near)[1]), integers_of([0, *np.cumsum(near.sum(1))])
        self.image, self.loss = field_of(np.zeros((WIDTH, HEIGHT)), ti.f32), field_of(0.0, ti.f32)
        self.weights = field_of(weights, ti.f32, needs_grad=False)

    @ti.kernel
    def draw(self):
        ti.loop_config(block_dim=AREA)
        for tile, thread in ti.ndrange(ACROSS * DOWN, AREA):
            batch = block.SharedArray(AREA, Splat)
            pixel, end = pixel_of(tile, thread), self.starts[tile + 1]
            is_inside = pixel.x < WIDTH and pixel.y < HEIGHT
            light, colour = ti.f32(is_inside), ti.f32(0)
            for first in range(self.starts[tile], end, AREA):
                if block.sync_all_nonzero(light < OPAQUE):
                    break
                if first + thread < end:
                    batch[thread] = self.splats[self.listed[first + thread]]
                block.sync()
                for k in range(min(AREA, end - first)):
                    if light < OPAQUE:
                        break
                    splat = batch[k]
                    alpha = splat[3] * ti.exp(-splat[2] * (pixel - splat.xy).norm_sqr())
                    if alpha < FAINT:
                        continue
                    colour += light * alpha * splat[4]
                    light *= 1 - alpha
            if is_inside:
                self.image[pixel] = colour

    @ti.kernel
    def draw_backward(self):
        ti.loop_config(block_dim=AREA)
        for tile, thread in ti.ndrange(ACROSS * DOWN, AREA):
            batch, sums = block.SharedArray(AREA, Splat), block.SharedArray(AREA, Splat)
            pixel, end = pixel_of(tile, thread), self.starts[tile + 1]
            light, behind, seed = ti.f32(0), ti.f32(0), ti.f32(0)
            if pixel.x < WIDTH and pixel.y < HEIGHT:
                light, behind, seed = 1, self.image[pixel], self.image.grad[pixel]
            for first in range(self.starts[tile], end, AREA):
                if first + thread < end:
                    batch[thread], sums[thread] = self.splats[self.listed[first + thread]], Splat(0)
                block.sync()
                for k in range(min(AREA, end - first)):
                    splat, gradient = batch[k], Splat(0)
                    offset = pixel - splat.xy
                    alpha = splat[3] * ti.exp(-splat[2] * offset.norm_sqr())
                    shows = light >= OPAQUE and alpha >= FAINT
                    if shows:
                        behind -= light * alpha * splat[4]
                        by_log = (light * splat[4] - behind / (1 - alpha)) * alpha
                        by_place = 2 * splat[2] * offset * by_log
                        gradient = seed * Splat(by_place, -offset.norm_sqr() * by_log, by_log / splat[3], light * alpha)
                        light *= 1 - alpha
                    if warp.any_nonzero(ALL, shows):
                        add_over_warp(sums[k], gradient)
                block.sync()
                if first + thread < end:
                    self.splats.grad[self.listed[first + thread]] += sums[thread]

    @ti.ad.grad_replaced
    def draw_with_own_backward(self):
        self.draw()

    @ti.ad.grad_for(draw_with_own_backward)
    def own_backward(self):
        self.draw_backward()

    @ti.kernel
    def weigh(self):
        for pixel in ti.grouped(self.image):
            self.loss[None] += self.image[pixel] * self.weights[pixel]


def reference(splats, weights):
    """The image and the gradient, in double."""
    leaves = torch.tensor(splats, dtype=torch.float64, requires_grad=True)
    x, y = torch.meshgrid(torch.arange(WIDTH), torch.arange(HEIGHT), indexing="ij")
    light, image = torch.ones(x.shape, dtype=torch.float64), 0
    for at_x, at_y, sharpness, opacity, brightness in leaves:
        alpha = opacity * torch.exp(-sharpness * ((x - at_x) ** 2 + (y - at_y) ** 2))
        alpha = alpha * (alpha >= FAINT) * (light >= OPAQUE)
        image, light = image + light * alpha * brightness, light * (1 - alpha)
    assert (light < OPAQUE).any()
    (image * torch.tensor(weights)).sum().backward()
    return image.detach().numpy(), leaves.grad.numpy()


@pytest.mark.parametrize("method", ["draw", "draw_with_own_backward"])
def test_the_image_and_its_gradient(device, method):
    ti.init()
    splats = uniform((COUNT, 5), 0, [0, 0, 0.1, 0.3, 0], [WIDTH, HEIGHT, 0.6, 0.9, 1]).astype(np.float32)
    weights = uniform((WIDTH, HEIGHT), 1, -1, 1)
    image, gradient = reference(splats, weights)
    rasteriser = Rasteriser(splats, weights)
    rasteriser.draw()
    assert_values(rasteriser.image, image, 1e-5)
    with ti.ad.Tape(rasteriser.loss):
        getattr(rasteriser, method)()
        rasteriser.weigh()
    assert_values(rasteriser.splats.grad, gradient, 1e-4)
