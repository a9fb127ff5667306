"""How each of Taichi's examples is compared, where that is not simply unchanged and after `FRAMES` frames."""

import dataclasses

FRAMES = 3

SKIPPED = {
    "rendering/taichi_ngp": "it needs a download and OpenCV; ngp_frame.py runs its kernels",
}

# What the error must say.
REFUSED = {
    "algorithm/print_offset": "addresses of elements",
    "rendering/simple_texture": "textures",
}


@dataclasses.dataclass
class Adjustment:
    frames: int = 1
    # Text to replace, on both sides.
    edits: dict[str, str] = dataclasses.field(default_factory=dict)
    # Arrays whose rows are appended through an atomic counter, and so have no defined order.
    unordered: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    # For Pullback's environment.
    variables: dict[str, str] = dataclasses.field(default_factory=dict)

    def apply(self, text):
        for old, new in self.edits.items():
            if old not in text:
                raise ValueError(f"the example no longer holds {old!r}")
            text = text.replace(old, new)
        return text


# Taichi's fast maths changes last bits. That moves samples across an edge, or grows without bound in a chaotic map.
_EXACT = {"ti.init(arch=ti.gpu)": "ti.init(fast_math=False)"}
_UNCHECKED = {"ti.init(arch=ti.gpu)": "ti.init(fast_math=False, check_out_of_bound=False)"}
# These rely on a gradient stopping at a field that says nothing of it.
_CUT = {"PULLBACK_INFER_GRAD": "0"}
# Where a stencil leaves its field, Taichi finds another field or crashes.
_WRAPPED = {f"{axis} {sign} 1{end}": f"({axis} {sign} 1) % 512{end}" for axis, end in ("i,", "j]") for sign in "+-"}
# In free fall, strain and the velocity gradient are nothing but rounding errors, so these bodies start deformed.
_SWIRL = "v[i] = ti.Vector([x[i].y - 0.4, 0.5 - x[i].x]) * 4"


def _bent(field, before, amount=0.25):
    return {before: f"    {field}.from_numpy({field}.to_numpy() + {field}.to_numpy() ** 3 * {amount})\n{before}"}


def _dragged(window):
    """Nothing moves in these fluids until the mouse does."""
    return {f"{window}.get_cursor_pos()": f"(0.4 + {window}.frame / 50, 0.5)"}


# The packing itself needs neither OpenCV nor Cairo.
_PACKING_ALONE = {
    "    import cairo\n    import cv2\n": "    import scipy.ndimage\n",
    'if __name__ == "__main__":\n    main()': """
picture = np.add.outer(np.sin(np.arange(400) / 40), np.cos(np.arange(600) / 55)).round()
distances = scipy.ndimage.distance_transform_edt(scipy.ndimage.morphological_gradient(picture, 2) < 0.3).astype("f4")
filled = np.zeros(distances.shape, np.int32)
counts = np.array([add_new_circles(filled, distances, radius, 2 * radius) for radius in (16, 8, 4, 2)])
""",
}

ADJUSTED = {
    "algorithm/circle_packing_image": Adjustment(edits=_PACKING_ALONE),
    # Its hash too shows the last bit of a sine.
    "algorithm/marching_squares": Adjustment(
        FRAMES, {"time.perf_counter()": "time.time_ns() / 1e9", "262144, 32768": "2.6, 3.3"}, ("edges.p0", "edges.p1")
    ),
    # Taichi's sums of two million terms in f32 are off by a thousandth.
    "algorithm/mgpcg": Adjustment(FRAMES, {"real = ti.f32": "real = ti.f64"}),
    "algorithm/mgpcg_advanced": Adjustment(
        edits={"kernel_profiler=True": "default_fp=ti.f64", "max_iters=400": "max_iters=3", "ti.tools.imshow": "id"}
    ),
    "algorithm/mciso_advanced": Adjustment(FRAMES, unordered=("main.r", "self.r", "ret")),
    # As a dense array, its lists would take 30 GB.
    "rendering/oit_renderer": Adjustment(
        edits={"ti.init(arch=ti.cuda)": "ti.init(fast_math=False)", "1000, 1000": "250, 250", "2048": "64"}
    ),
    "rendering/sdf_renderer": Adjustment(
        edits=_EXACT | {"if i % interval == 0 and i > 0": "if True", "1280, 720": "320, 180"}
    ),
    "rendering/taichi_logo": Adjustment(edits={"ti.init()": "ti.init(fast_math=False)"}),
    # Matplotlib has dropped this name.
    "simulation/euler": Adjustment(FRAMES, {"cm.get_cmap(": "__import__('matplotlib').colormaps.get_cmap("}),
    "simulation/eulerfluid2d": Adjustment(FRAMES, _UNCHECKED | _dragged("window") | _WRAPPED),
    "simulation/fem99": Adjustment(edits=_bent("pos", "    gui = ti.GUI(") | {"range(30)": "range(1)"}, variables=_CUT),
    "simulation/fem128": Adjustment(
        edits=_bent("pos", "    gui = ti.GUI(") | {"range(50)": "range(1)"}, variables=_CUT
    ),
    "simulation/fractal": Adjustment(FRAMES, _EXACT),
    "simulation/implicit_fem": Adjustment(
        edits=_bent("F_x", "    if use_sparse:\n        init_A")
        | {"use_sparse = args.use_sparse": "use_sparse = True"},
        unordered=("indices",),
    ),
    # These two are no fields, but a colour map's 256 steps.
    "simulation/karman_vortex_street": Adjustment(FRAMES, ignored=("vor_img", "img")),
    "simulation/mandelbrot_zoom": Adjustment(edits=_EXACT),
    "simulation/mpm3d": Adjustment(edits={"F_J[i] = 1": "F_J[i] = 1; F_v[i] = 4 * (F_x[i].yzx - 0.35)"}),
    "simulation/mpm88": Adjustment(FRAMES, {"v[i] = [0, -1]": _SWIRL}),
    # Taichi's 2 x 2 SVD drops a shear below 1e-5, which from the second step on shows in the stiff snow.
    "simulation/mpm99": Adjustment(1, {"v[i] = ti.Matrix([0, 0])": _SWIRL, "int(2e-3 // dt)": "1"}),
    "simulation/mpm128": Adjustment(1, {"v[i] = [0, 0]": _SWIRL, "int(2e-3 // dt)": "1"}),
    "simulation/mpm_lagrangian_forces": Adjustment(
        edits=_bent("x", "    vertices_ =", 0.05) | {"int(1e-2 // dt)": "1"}
    ),
    "simulation/snow_phaseField": Adjustment(edits={"int(4 * 1.0e-4 / self.dt)": "1"}),
    "simulation/stable_fluid": Adjustment(FRAMES, _dragged("gui") | {"gui.is_pressed(ti.GUI.LMB)": "True"}),
    # Its hash is the fraction of a large multiple of a sine, which shows that sine's last bit.
    "algorithm/poisson_disk_sampling": Adjustment(FRAMES, _EXACT | {"43758.5453": "4.37585453"}),
    "rendering/cornell_box": Adjustment(),
}

# These run on Pullback alone, since Taichi's results are no oracle.
ONLY_RUN = {
    # It writes outside its fields, and so into others.
    "autodiff/diff_sph": Adjustment(FRAMES, {"random_seed=5)": "random_seed=5, check_out_of_bound=False)"}),
}
