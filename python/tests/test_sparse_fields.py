"""Pointer, bitmasked and dynamic nodes. test_sparse_gradients.py has their derivatives."""

import contextlib
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from support import refused

import pullback
import pullback.taichi as ti


def visited(node, rank=1):
    found = ti.Vector.field(rank, int, 512)
    count = ti.field(int, ())

    @ti.kernel
    def visit():
        for cell in ti.grouped(node):
            found[ti.atomic_add(count[None], 1)] = cell

    visit()
    cells = sorted(map(tuple, found.to_numpy()[: count[None]].tolist()))
    return [cell[0] for cell in cells] if rank == 1 else cells


def slots(field):
    return field._storage.sparse.rows * field.parent(2).shape[0] // field.shape[0]


def test_loops_count_in_the_cells_of_their_node(device):
    x = ti.field(float)
    top = ti.root.pointer(ti.i, 4)
    middle = top.pointer(ti.i, 2)
    leaf = middle.dense(ti.i, 2)
    leaf.place(x, offset=-8)
    x[-3] = 1
    assert [visited(each) for each in (x, x.snode, leaf, middle, top)] == [[-4, -3], [-4, -3], [4, 5], [2], [1]]
    assert (x.shape, top.shape, x.parent(3), x.parent(4)) == ((16,), (4,), top, ti.root)
    assert x.snode.parent(0) == x.snode


def test_a_leaf_says_whether_its_field_has_a_gradient(interpreter):
    fields = [ti.field(float, 2, needs_grad=wanted) for wanted in (True, None)]
    assert [field.snode.ptr.has_adjoint() for field in fields] == [True, False]


def test_a_loop_over_a_dense_node_visits_all_its_cells(interpreter):
    blocks = ti.root.dense(ti.i, 2)
    x = ti.field(int)
    blocks.dense(ti.ij, (2, 3)).place(x, offset=(1, 1))
    assert visited(blocks) == [0, 1]
    assert visited(x.parent(), 2) == [(i, j) for i in range(4) for j in range(3)]


def test_cells_are_activated_asked_for_and_deactivated(device):
    x = ti.field(float)
    top = ti.root.pointer(ti.i, 4)
    bits = top.bitmasked(ti.i, 4)
    bits.place(x)

    @ti.kernel
    def change() -> ti.types.vector(6, int):
        before = ti.is_active(top, 2)
        ti.activate(bits, [9])
        x[10], x[15] = 1, 2
        ti.deactivate(bits, 10)
        ti.deactivate(top, ti.rescale_index(x, top, [15]))
        asked = [ti.is_active(top, 2), ti.is_active(bits, 9), ti.is_active(bits, 10), ti.is_active(bits, 15)]
        return ti.Vector([before, *asked, int(x[10] + x[15])])

    assert change().to_list() == [0, 1, 1, 0, 0, 0]
    assert visited(x) == [9]
    bits.deactivate_all()
    assert (visited(x), visited(top)) == ([], [2])
    ti.deactivate_all_snodes()
    assert visited(top) == []


def test_a_loop_does_not_visit_what_it_activates(engine):
    x = ti.field(int)
    ti.root.pointer(ti.i, 64).dense(ti.i, 2).place(x)

    @ti.kernel
    def spread():
        for i in x:
            x[i + 2] += 1

    x[0] = 0
    for _ in range(3):
        spread()
    assert x.to_numpy()[:10].tolist() == [0, 0, 3, 3, 2, 2, 1, 1, 0, 0]


def test_no_activate_drops_writes_to_inactive_cells(device):
    x, y = ti.field(int), ti.field(int)
    blocks = ti.root.pointer(ti.i, 4)
    blocks.dense(ti.i, 2).place(x)
    ti.root.dynamic(ti.i, 8).place(y)
    x[2] = y[2] = 0

    @ti.kernel
    def write():
        ti.no_activate(blocks, y)
        for i in range(8):
            x[i] = i
            y[i] += i

    write()
    assert (x.to_numpy().tolist(), y.to_numpy().tolist()) == ([0, 0, 2, 3, 0, 0, 0, 0], [0, 1, 2, 0, 0, 0, 0, 0])


def test_an_index_may_depend_on_what_the_kernel_writes(engine):
    following, count = ti.field(int), ti.field(int, ())
    ti.root.pointer(ti.i, 1 << 22).dense(ti.i, 4).place(following)

    @ti.kernel
    def walk() -> int:
        at = 1
        while at < 1_000_000:
            following[at] = 3 * at
            at = following[at]
        for p in range(50):
            following[2_000_000 + 1000 * ti.atomic_add(count[None], 1) + 4 * p] = 1
        return at

    assert walk() == 3**13
    assert (count[None], following.to_numpy().sum()) == (50, sum(3**k for k in range(1, 14)) + 50)


def test_a_race_that_decides_an_index_runs_in_order(engine):
    x = ti.field(int)
    ti.root.pointer(ti.i, 64).dense(ti.i, 2).place(x)
    x[0] = 1

    @ti.kernel
    def flood():
        for i in range(40):
            if x[i] != 0:
                x[i + 1] = x[i] + 1

    flood()
    assert x.to_numpy()[:42].tolist() == [*range(1, 42), 0]


def test_more_blocks_than_one_search_finds(machine_code):
    x = ti.field(ti.i64)
    ti.root.pointer(ti.ijk, 1 << 12).dense(ti.ijk, 2).place(x)

    @ti.kernel
    def scatter_and_sum() -> ti.i64:
        for p in range(20_000):
            x[p % 7 * 1000, p // 7 * 2, 8191 - p % 5] = p
        total = ti.i64(0)
        for cell in ti.grouped(x):
            total += x[cell]
        return total

    assert scatter_and_sum() == sum(range(20_000))


def test_lists_of_structs(device):
    hit = ti.types.struct(depth=float, colour=ti.math.ivec2)
    hits, single = hit.field(), ti.Vector.field(2, int)
    ti.root.dense(ti.i, 3).dynamic(ti.j, 100, chunk_size=4).place(hits)
    ti.root.dynamic(ti.i, 1 << 30).place(single)

    @ti.kernel
    def collect() -> int:
        for i in range(3):
            hits[i].deactivate()
            for k in range(10 * i):
                place = hits[i].append(hit(k, [i, k]))
                hits[i, place].depth += 0.5
            single.append([i, hits[i].length()])
        return single.length()

    assert (collect(), collect()) == (3, 6)
    assert sorted(single[k].to_list() for k in range(6)) == sorted([[i, 10 * i] for i in range(3)] * 2)
    assert hits.depth.to_numpy()[2, :21].tolist() == [k + 0.5 for k in range(20)] + [0]
    assert (hits[1, 9].colour.to_list(), len(visited(hits, 2))) == ([1, 9], 30)


def test_lists_below_blocks_sort_particles(engine):
    members = ti.field(int)
    blocks = ti.root.pointer(ti.i, 1000)
    blocks.dynamic(ti.j, 1 << 20, 16).place(members, offset=(-500, 0))
    sums = ti.field(int, 5)

    @ti.kernel
    def sort_out():
        for p in range(300):
            ti.append(members.parent(), p % 5 * 100 + 500, p)
        for block, k in members:
            sums[block // 100] += members[block, k] + ti.length(members.parent(), block + 500)

    sort_out()
    assert sums.to_numpy().tolist() == [sum(range(k, 300, 5)) + 60 * 60 for k in range(5)]
    assert visited(blocks) == [500, 600, 700, 800, 900]


def test_lists_are_filled_and_sorted_in_one_loop(engine):
    values = np.random.default_rng(0).integers(100, size=(9, 30))
    lists = ti.field(int)
    ti.root.dense(ti.i, 9).dynamic(ti.j, 30, 8).place(lists)

    @ti.kernel
    def sort_odd(source: ti.types.ndarray()):
        for i in range(9):
            for k in range(30):
                if source[i, k] % 2:
                    lists[i].append(source[i, k])
            for end in range(lists[i].length()):
                for j in range(lists[i].length() - 1 - end):
                    if lists[i, j] > lists[i, j + 1]:
                        lists[i, j], lists[i, j + 1] = lists[i, j + 1], lists[i, j]

    sort_odd(values.astype(np.int32))
    assert [row[row > 0].tolist() for row in lists.to_numpy()] == [sorted(row[row % 2 == 1]) for row in values]


def test_a_write_lengthens_a_list(device):
    x = ti.field(int)
    ti.root.dense(ti.j, 2).dynamic(ti.i, 50, 8).place(x)

    @ti.kernel
    def write():
        x[1, 1] = 7

    write()
    x[20, 0] = 1
    assert visited(x, 2) == sorted([(0, 1), (1, 1)] + [(i, 0) for i in range(21)])


def test_bulk_writes_of_values_reach_only_active_cells(device):
    x, dense = ti.Vector.field(2, float, needs_grad=True), ti.Vector.field(2, float, 6)
    ti.root.pointer(ti.i, 3).dense(ti.i, 2).place(x)
    x[2][1] = 1
    values, active = np.arange(12.0).reshape(6, 2), np.isin(np.arange(6), [2, 3])[:, None]
    for field, copied in ((x, values * active), (x.grad, values)):
        field.from_numpy(values)
        np.testing.assert_array_equal(field.to_numpy(), copied)
        field.get_scalar_field(1).fill(3)
        np.testing.assert_array_equal(field.to_torch(), np.where(active & [False, True], 3, copied))
    x.fill([1, 2])
    dense.copy_from(x)
    np.testing.assert_array_equal(dense.to_numpy(), [1, 2] * active)


def test_a_gradient_that_is_placed_in_another_tree_is_cleared_with_that(interpreter):
    x = ti.field(float)
    values, gradients = (ti.root.pointer(ti.i, 4) for _ in range(2))
    values.place(x)
    gradients.place(x.grad)
    x[1], x.grad[1] = 2, 3
    gradients.deactivate_all()
    assert (x[1], x.grad[1]) == (2, 0)


@pytest.mark.parametrize("on_tape", [False, True])
def test_memory_follows_the_active_blocks(device, on_tape):
    x, loss = ti.field(float, needs_grad=True), ti.field(float, (), needs_grad=True)
    blocks = ti.root.pointer(ti.i, 1 << 24)
    blocks.dense(ti.i, 8).place(x)

    @ti.kernel
    def move(start: int, count: int):
        for block in blocks:
            ti.deactivate(blocks, block)
        for i in range(start, start + count):
            x[8 * i] = 1
        loss[None] = x[8 * start]

    for step in range(40):
        with ti.ad.Tape(loss) if on_tape else contextlib.nullcontext():
            move(1000 * step, 50)
    assert 50 <= slots(x) <= 200
    move(0, 5000)
    for _ in range(2):
        blocks.deactivate_all()
    assert slots(x) < 10


def test_a_field_that_is_placed_later_is_deactivated_too(interpreter):
    x, y = ti.field(int), ti.field(int)
    blocks = ti.root.pointer(ti.i, 4)
    blocks.place(x)

    @ti.kernel
    def drop():
        ti.deactivate(blocks, 1)

    drop()
    blocks.dense(ti.i, 2).place(y)
    x[1], y[3] = 1, 1
    drop()
    assert (x[1], y[3]) == (0, 0)


def test_a_tree_goes_with_its_owner(interpreter):
    @ti.data_oriented
    class Owner:
        def __init__(self):
            self.x = ti.field(int)
            self.blocks = ti.root.pointer(ti.i, 4)
            self.blocks.place(self.x)

        @ti.kernel
        def write(self):
            self.x[1] = 1

    owner = Owner()
    owner.write()
    node, storage = weakref.ref(owner.blocks), weakref.ref(owner.x._storage)
    del owner
    gc.collect()
    assert node() is storage() is None


def test_a_destroyed_tree_says_so(interpreter):
    tree, x = ti.FieldsBuilder(), ti.field(int)
    blocks = tree.pointer(ti.i, 4)
    blocks.place(x)
    x[1] = 1
    tree.deactivate_all()
    assert x[1] == 0
    tree.finalize().destroy()
    for use in (blocks.deactivate_all, lambda: x[1]):
        with pytest.raises(pullback.Error, match="destroyed"):
            use()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_has_the_same_cells_and_is_independent(device, clone):
    x, members = ti.Vector.field(2, float, needs_grad=True), ti.field(int)
    top = ti.root.pointer(ti.ij, 1 << 12)
    top.bitmasked(ti.ij, 2).place(x, offset=(-9, 0))
    top.dynamic(ti.k, 100).place(members)
    x[-9, 8000], x[3, 3], members[7, 7, 2] = [1, 2], [0, 0], 5
    x.grad[3, 3] = [3, 4]
    other_x, other_members, other_top = clone((x, members, top))
    top.deactivate_all()
    assert (visited(other_x, 2), len(visited(other_members, 3))) == ([(-9, 8000), (3, 3)], 3)
    assert (other_x[-9, 8000].to_list(), other_x.grad[3, 3].to_list(), other_members[7, 7, 2]) == ([1, 2], [3, 4], 5)
    other_top.deactivate_all()
    assert (visited(other_x, 2), other_x.grad[3, 3].to_list(), other_members[7, 7, 2]) == ([], [0, 0], 0)


def test_the_shorthand_for_a_grid(interpreter):
    grid = ti.sparse.grid({"mass": float, "velocity": ti.math.vec2}, (10, 5))
    grid[1, 1].mass = 2
    assert ti.sparse.usage(grid) == pytest.approx(0.02)


def test_an_index_outside_is_an_error_and_changes_nothing(device):
    x, full = ti.field(int), ti.field(int)
    ti.root.pointer(ti.ij, 2).dense(ti.ij, 4).place(x, offset=(-4, 0))
    ti.root.dynamic(ti.i, 2).place(full)

    @ti.kernel
    def store(i: int) -> int:
        x[i, 0] = 1  # here
        return ti.select(i > 0, x[i + 100, 0], 0)

    @ti.kernel
    def overfill() -> int:
        for k in range(3):
            full.append(k)  # here
        return 0

    with refused(IndexError, "index -5 is out of range for axis 0 of x, which runs from -4 to 3"):
        store(-5)
    assert visited(x, 2) == []
    with pytest.raises(IndexError, match="index 101 is out of range"):
        store(1)
    assert store(0) == 0
    with refused(IndexError, "index 2 is out of range for axis 0 of full"):
        overfill()
    assert visited(full) == [0, 1]
    with pytest.raises(IndexError, match=r"x\[0, 8\] is out of range"):
        x[0, 8] = 1


def test_without_checks_an_index_outside_reads_zero_and_stores_nothing():
    ti.init(check_out_of_bound=False)
    x = ti.field(int)
    ti.root.pointer(ti.i, 2).dense(ti.i, 4).place(x)

    @ti.kernel
    def around(i: int) -> int:
        for k in ti.static(range(-1, 2)):
            x[i + k] += 1
        return x[i - 1] + x[i] + x[i + 1]

    assert (around(0), around(8), around(4)) == (2, 1, 3)
    assert x.to_numpy().tolist() == [1, 1, 0, 1, 1, 1, 0, 1]
    ti.reset()


@pytest.mark.parametrize(
    "make, text",
    [
        (lambda: ti.root.dynamic(ti.ij, 4), "has 2 axes but must have one"),
        (lambda: ti.root.dense(ti.i, 2).dynamic(ti.i, 4), "one that no node above it has"),
        (lambda: ti.root.dynamic(ti.i, 4).dense(ti.j, 2), "only fields"),
        (lambda: ti.root.dynamic(ti.i, 4, 0), "chunk_size is 0"),
        (lambda: ti.root.pointer(ti.i, 1 << 20).dense(ti.i, 1 << 20), "from 1 to 2147483647"),
        (lambda: ti.root.pointer(ti.ijk, 1 << 20), "limit of 2\\^52"),
    ],
)
def test_a_bad_tree_is_refused(interpreter, make, text):
    with pytest.raises(ValueError, match=text):
        make()


def test_misuse_in_a_kernel_is_named(interpreter):
    x, dense, members = ti.field(int), ti.field(int, 4), ti.Vector.field(2, int)
    blocks = ti.root.pointer(ti.i, 4)
    blocks.dense(ti.i, 2).place(x)
    ti.root.dense(ti.i, 2).dynamic(ti.j, 4).place(members)

    @ti.kernel
    def misuse(how: ti.template()):
        how()

    for how, text in [
        (lambda: ti.is_active(dense.parent(), 0), "needs a pointer, bitmasked or dynamic node"),
        (lambda: ti.activate(blocks, [0, 0]), "needs 1 indices for this node but got 2"),
        (lambda: ti.deactivate(x.parent(), 0), "deactivate needs a pointer"),
        (lambda: ti.length(blocks, 0), "length needs a dynamic"),
        (lambda: ti.append(members.parent(), 0, [1, 2, 3]), "got 3 numbers but an element of the list has 2"),
        (lambda: members.length(), r"write x\[i\].length"),
        (lambda: blocks.deactivate_all(), "call ti.deactivate"),
    ]:
        with pytest.raises(ti.TaichiCompilationError, match=text):
            misuse(how)


@pytest.mark.parametrize("step", [1, -1])
def test_a_search_for_a_free_cell_crosses_many_new_blocks(machine_code, step):
    taken = ti.field(ti.i32)
    ti.root.pointer(ti.i, 300).dense(ti.i, 2).place(taken)

    @ti.kernel
    def claim():
        for _ in range(590):
            cell = 0 if step > 0 else 599
            while ti.atomic_or(taken[cell], 1) != 0:
                cell += step

    claim()
    np.testing.assert_array_equal(taken.to_numpy()[::step], np.arange(600) < 590)
    assert ti.sparse.usage(taken) == pytest.approx(590 / 600)
