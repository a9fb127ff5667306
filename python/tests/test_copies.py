"""`copy.deepcopy` and `pickle` of fields and of what holds them."""

import copy
import gc
import io
import pickle
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CUDA, assert_values, assert_zero, field_of, run_python, uniform

import pullback
import pullback.taichi as ti
from pullback.torch import differentiable


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


either_way = pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])


@ti.dataclass
class Bead:
    place: ti.math.vec2
    count: int

    @ti.func
    def reach(self):
        return self.place.norm_sqr()

    @property
    def twice(self):
        return 2 * self.count


@ti.data_oriented
class Necklace:
    """Has one of everything that can be pickled."""

    def __init__(self):
        self.beads = Bead.field(shape=3, needs_grad=True)
        self.places = self.beads.place
        self.gain = ti.field(ti.f64, (), needs_grad=True)
        self.slope, self.alias = self.gain.grad, self.gain
        self.loss = ti.field(ti.f64, (), needs_grad=True)
        self.grid = ti.Matrix.field(2, 3, ti.f32)
        self.node = ti.root.dense(ti.j, 2).dense(ti.i, 4)
        self.node.place(self.grid, offset=(-1, 5))
        self.corner = self.grid.get_scalar_field(1, 2)
        self.flags, self.later = ti.ndarray(ti.u1, 2), ti.field(ti.i8)
        self.arrows = ti.Vector.ndarray(2, ti.u64, 1)
        self.settings = [ti.f32, ti.math.vec3, ti.math.uvec2, Bead, ti.ij, ti.cpu, ti.Layout.SOA, ti.root]
        self.values = ti.types.vector(2, ti.i16)(3, 4), Bead([1, 2], 3), ti.Struct(size=ti.Matrix([[1.5], [2]]))
        self.run, self.run_back, self.weight = self.measure, self.measure.grad, self.scale

        self.places.from_numpy(np.arange(6).reshape(3, 2))
        self.grid.from_numpy(np.arange(48).reshape(4, 2, 2, 3))
        self.gain[None], self.flags[1], self.arrows[0] = 2, True, [2**64 - 1, 7]

    @ti.func
    def scale(self):
        return self.gain[None]

    @ti.kernel
    def measure(self):
        for i in self.beads:
            self.loss[None] += self.weight() * self.beads[i].reach()


def trained_necklace():
    necklace = Necklace()
    with ti.ad.Tape(necklace.loss):
        necklace.run()
    return necklace


def check_necklace(it):
    places = np.arange(6).reshape(3, 2)
    assert it.places is it.beads.place
    assert it.alias is it.gain
    assert it.slope is it.gain.grad
    assert it.grid.parent() is it.node
    assert (it.loss[None], it.slope[None], it.corner[2, 6]) == (110, 55, 47)
    assert_values(it.beads.grad.place, 4 * places)
    assert_values(it.grid, np.arange(48).reshape(4, 2, 2, 3))
    assert (it.grid.dtype, it.flags.to_numpy().tolist(), it.arrows[0].to_list()) == (ti.f32, [0, 1], [2**64 - 1, 7])
    assert (type(it.flags), type(it.arrows)) == (ti.ScalarNdarray, ti.VectorNdarray)
    assert it.settings == [ti.f32, ti.math.vec3, ti.math.uvec2, Bead, ti.ij, ti.cpu, ti.Layout.SOA, ti.root]
    vector, bead, struct = it.values
    assert (vector.to_numpy().dtype, vector.y, bead.twice, struct.size.to_list()) == (np.int16, 4, 6, [[1.5], [2]])
    ti.root.dense(ti.i, 2).place(it.later)
    it.corner[-1, 5], it.gain[None] = -1, 3
    assert it.grid[-1, 5][1, 2] == -1
    with ti.ad.Tape(it.loss):
        it.run()
    assert it.loss[None] == 165
    it.loss.grad[None] = 1
    it.run_back()
    assert_values(it.places.grad, 12 * places)


@either_way
def test_a_copy_is_independent_and_keeps_what_was_shared(device, clone):
    original = trained_necklace()
    twin = clone(original)
    check_necklace(twin)
    assert (original.gain[None], original.loss[None], original.corner[-1, 5]) == (2, 110, 5)
    storage = weakref.ref(twin.gain._storage)
    del twin
    gc.collect()
    assert storage() is None


def test_the_first_version_of_the_format_still_loads(device):
    """Never write that file again. A new version of the format adds another."""
    check_necklace(pickle.loads(Path(__file__).with_name("pullback-field-1.pickle").read_bytes()))


def test_a_pickle_names_only_what_is_public(interpreter):
    named = set()

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    Spy(io.BytesIO(pickle.dumps(Necklace()))).load()
    assert {each for each in named if each[0] != __name__} == {("pullback.taichi.pickling", "rebuild")}


def test_a_run_is_loaded_by_another_process_on_another_device(machine_code, tmp_path):
    torch.save({"run": trained_necklace(), "table": field_of([1.0, 2.0])}, tmp_path / "run.pt")
    script = f"""
import sys
sys.path.append({str(Path(__file__).parent)!r})
import pickle, torch, test_copies
test_copies.ti.init()
test_copies.check_necklace(torch.load("run.pt", weights_only=False)["run"])
open("back", "wb").write(pickle.dumps(test_copies.trained_necklace()))
"""
    result = run_python("-c", script, folder=tmp_path, **CUDA)
    assert result.returncode == 0, result.stderr
    check_necklace(pickle.loads((tmp_path / "back").read_bytes()))


def test_fields_load_with_weights_only(interpreter):
    file = io.BytesIO()
    torch.save({"table": field_of([1.0, 2.0])}, file)
    file.seek(0)
    with torch.serialization.safe_globals([ti.pickling.rebuild]):
        assert_values(torch.load(file, weights_only=True)["table"], [1, 2])


@either_way
@pytest.mark.parametrize("make", [ti.field, ti.ndarray])
def test_a_gradient_that_is_copied_alone_is_not_cleared_with_the_others(interpreter, clone, make):
    x = make(float, 2, needs_grad=True)
    x.grad.fill(3)
    alone, (early, twin) = clone(x.grad), clone([x.grad, x])
    assert early is twin.grad
    assert_values(early, [3, 3])
    ti.ad.clear_all_gradients()
    assert_values(alone, [3, 3])
    assert_zero(early)


@either_way
def test_a_copy_tells_seeds_from_what_a_tape_left(interpreter, clone):
    @ti.kernel
    def square(a: ti.template(), b: ti.template()):
        for i in a:
            b[i] = a[i] ** 2

    @ti.kernel
    def total(b: ti.template(), loss: ti.template()):
        for i in b:
            loss[None] += b[i]

    def differentiate(x, y, loss):
        with ti.ad.Tape(loss, clear_gradients=False):
            square(x, y)
            total(y, loss)

    fields = field_of([1.0, 2.0]), field_of([0.0, 0.0]), field_of(0.0)
    differentiate(*fields)
    fields[1].grad[1] = 10
    twins = clone(fields)
    differentiate(*twins)
    assert_values(twins[0].grad, [2 + 2, 4 + 4 + 40])


@either_way
def test_duals_and_needs_grad_are_copied(interpreter, clone):
    plain, stopped, full = (ti.field(float, 2, needs_grad=flag) for flag in (None, False, True))
    assert not clone(full)._storage.core.has_dual
    full.dual.fill(4)
    twins = clone([plain, stopped, full])
    assert [twin._storage.needs_grad for twin in twins] == [None, False, True]
    assert_values(twins[2].dual, [4, 4])
    copy.copy(full)[0] = 9
    assert (full[0], twins[2][0]) == (9, 0)


@either_way
def test_a_half_field_keeps_its_wider_derivatives(interpreter, clone):
    x = ti.field(ti.f16, 2, needs_grad=True)
    x.fill(1.5)
    x.grad.fill(2**20 + 1)
    twin, alone = clone(x), clone(x.grad)
    assert (twin.dtype, twin[1], twin.grad[1], alone[1]) == (ti.f16, 1.5, 2**20 + 1, 2**20 + 1)


@either_way
def test_the_copy_of_a_tree_is_destroyed_apart(interpreter, clone):
    builder, x = ti.FieldsBuilder(), ti.field(int)
    builder.dense(ti.i, 2).place(x)
    tree, twin = clone((builder.finalize(), x))
    tree.destroy()
    assert x[0] == 0
    with pytest.raises(pullback.Error, match="its tree was destroyed"):
        clone(twin)


@ti.kernel
def add_cubes(x: ti.template(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 3


def test_a_deep_copy_in_a_mode_keeps_the_derivative(device):
    values = uniform(3)
    x, loss = field_of(values), field_of(0.0)
    x.grad.fill(7)
    with ti.ad.Tape(loss, clear_gradients=False):
        add_cubes(copy.deepcopy({"x": x, "slope": x.grad})["x"], loss)
    assert_values(x.grad, 7 + 3 * values**2)
    with ti.ad.FwdMode(loss, x, seed=[1, 0, 2]):
        add_cubes(copy.deepcopy(x), loss)
    assert_values(loss.dual, 3 * values[0] ** 2 + 6 * values[2] ** 2)


def test_a_pickle_cannot_come_back_into_the_mode_that_it_left(interpreter):
    x, loss = field_of([1.0, 2.0]), field_of(0.0)
    with ti.ad.Tape(loss):
        add_cubes(x, loss)
        data = pickle.dumps(x)
        with pytest.raises(pullback.GradientError, match=r"(?s)deepcopy keeps it.*data = pickle.dumps"):
            pickle.loads(data)
    assert_values(x.grad, [3, 12])
    with ti.ad.Tape(loss):
        add_cubes(twin := pickle.loads(data), loss)
    assert_values(twin.grad, [3, 12])
    assert_zero(x.grad)


@ti.data_oriented
class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = torch.nn.Parameter(torch.tensor([1.0, 2.0], dtype=torch.float64))
        self.state = ti.field(ti.f64, 2)
        self.mask = field_of([1.0, 3.0], needs_grad=False)

    @ti.kernel
    def apply_mask(self):
        for i in self.state:
            self.state[i] *= self.mask[i] * self.state[i]

    @differentiable
    def forward(self, between=lambda module: module):
        self.state.from_torch(self.taps)
        module = between(self)
        module.apply_mask()
        return module.state.to_torch()


@either_way
def test_a_module_is_copied_after_it_has_run(machine_code, clone):
    model = Filter()
    first = model()
    twin = clone(model)
    assert_values(twin.state, [1, 12])
    twin.mask.fill(5)
    (first + twin()).sum().backward()
    assert (model.taps.grad.tolist(), twin.taps.grad.tolist()) == ([2, 12], [10, 20])


def test_a_copy_inside_a_differentiable_function(machine_code):
    def with_copied_state(clone):
        def between(module):
            twin = copy.copy(module)
            twin.state = clone(module.state)
            return twin

        return between

    model = Filter()
    model(with_copied_state(copy.deepcopy)).sum().backward()
    assert model.taps.grad.tolist() == [2, 12]
    with pytest.raises(pullback.GradientError, match="was pickled and is loaded again"):
        model(with_copied_state(through_pickle))


def tampered(value, kind, change):
    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return lambda record: ti.pickling.rebuild(change(record) if record["kind"] == kind else record)

    return Reader(io.BytesIO(pickle.dumps(value))).load()


@pytest.mark.parametrize(
    ("kind", "parts", "message"),
    [
        ("field", {"format": "pullback-field/2"}, "has the format 'pullback-field/2' but this Pullback reads"),
        ("field", {"kind": "texture"}, "holds a 'texture', which is unknown"),
        ("field", {"storage": 3}, "field is damaged: its storage is 3"),
        ("field", {"component": 1}, "component 1 of a scalar field"),
        ("constant", {"name": "f128"}, "there is no 'f128'"),
        ("storage", {"shape": (2**30,)}, "has 16 bytes but shape"),
        ("node", {"lengths": [3]}, "but that of its node is"),
        ("contents", {"values": {"bytes": bytes(16), "crc32": 1}}, "values do not match their checksum"),
        ("contents", {"values": {}}, "it has no 'bytes'"),
        ("contents", {"seeded": [[(0, 3)]]}, "a box is empty or lies outside"),
        ("contents", {"computed": [[]]}, "a box has 0 axes"),
    ],
)
def test_damaged_and_later_pickles_are_refused(interpreter, kind, parts, message):
    x = field_of([1.0, 2.0])
    with pytest.raises(pullback.InvalidArgument, match=message):
        tampered(x, kind, lambda record: record | parts)
    assert_values(through_pickle(x), [1, 2])


def test_loading_a_field_needs_init(interpreter):
    data = pickle.dumps(field_of(1.0))
    ti.reset()
    with pytest.raises(pullback.Error, match=r"call ti.init\(\) first"):
        pickle.loads(data)
