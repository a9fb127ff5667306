"""Renders a small frame with the kernels of Taichi's `taichi_ngp` and random weights: ngp_frame.py EXAMPLE OUTPUT.

Taichi has no shared arrays on a CPU. With `--numpy-layers`, NumPy stands in for the two kernels that use them.
"""

import runpy
import sys
import types

import numpy as np
import taichi as ti

SIDE = 8


def layer(inputs, weights, width):
    """As the kernels sum: in order, and in half precision."""
    weights = weights[: width * inputs.shape[1]].reshape(width, -1)
    return np.add.accumulate(inputs[:, None, :] * weights, axis=2)[..., -1]


def exp(values):
    return np.exp(values.astype(np.float32)).astype(np.float16)


def use_numpy_layers(ngp, encode_direction):
    features = ti.Vector.field(32, ti.f16, ngp.N_rays)

    @ti.kernel
    def encode_directions():
        for sample in range(ngp.model_launch[None]):
            features[sample] = encode_direction(ngp.dirs[ngp.temp_hit[sample]])

    def put(field, values):
        # The last sample is a spare one, which the example's own kernels compute too.
        count, contents = ngp.model_launch[None], field.to_numpy()
        contents[ngp.temp_hit.to_numpy()[:count]] = values[:count]
        field.from_numpy(contents)

    def sigma_layer():
        weights = ngp.sigma_weights.to_numpy()
        hidden = layer(np.maximum(layer(ngp.xyzs_embedding.to_numpy(), weights, 64), 0), weights[64 * 32 :], 16)
        ngp.final_embedding.from_numpy(hidden)
        put(ngp.out_1, exp(hidden[:, 0]))

    def rgb_layer():
        encode_directions()
        weights = ngp.rgb_weights.to_numpy()
        hidden = layer(np.hstack([features.to_numpy()[:, :16], ngp.final_embedding.to_numpy()]), weights, 64)
        hidden = layer(np.maximum(hidden, 0), weights[64 * 32 :], 64)
        hidden = layer(np.maximum(hidden, 0), weights[64 * 96 :], 3)
        put(ngp.out_3, 1 / (1 + exp(-hidden)).astype(np.float32))

    ngp.sigma_layer, ngp.rgb_layer = sigma_layer, rgb_layer


def main(example, output, *options):
    # Only the download and the pictures need these.
    sys.modules |= {name: types.ModuleType(name) for name in ("cv2", "wget")}
    names = runpy.run_path(example)
    ti.init(arch=ti.cpu, fast_math=False, offline_cache=False)
    ngp = names["NGP_fw"](0.5, 1, 128, base_res=16, log2_T=19, res=[SIDE, SIDE], level=16, exp_step_factor=0)
    numbers = np.random.default_rng(0)
    for field, size in ((ngp.hash_embedding, 4), (ngp.sigma_weights, 0.4), (ngp.rgb_weights, 0.25)):
        field.from_numpy(((numbers.random(field.shape, np.float32) - 0.5) * 2 * size).astype(np.float16))
    ngp.density_bitfield.from_numpy(numbers.integers(0, 2**32, ngp.density_bitfield.shape, np.uint32))
    ngp.pose.from_numpy(np.array([[1, 0, 0, 0.1], [0, 1, 0, 0.05], [0, 0, 1, -1.2]], np.float16))
    ngp.directions.from_numpy(ngp.get_direction(1.4)[:, None, :].astype(np.float16))
    ngp.hash_table_init()
    if "--numpy-layers" in options:
        use_numpy_layers(ngp, names["dir_encode_func"])
    ngp.render(max_samples=24, T_threshold=1e-4)
    np.savez(output, **{name: getattr(ngp, name).to_numpy() for name in ("rgb", "depth", "opacity", "hits_t")})


if __name__ == "__main__":
    main(*sys.argv[1:])
