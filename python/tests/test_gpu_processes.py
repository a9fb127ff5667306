"""Starting and ending on a GPU. Each test has a process of its own, since the driver starts only once."""

import ctypes.util
import textwrap

import pytest
from support import CUDA, run_python

simulated = pytest.mark.simulated

PRELUDE = """
import ctypes, os, sys
import pullback
import pullback.taichi as ti
from pullback.taichi._base import _state

def on_gpu():
    return _state.context().runtime.uses_cuda

def simulated(name):
    return ctypes.CDLL(os.environ["PULLBACK_CUDA_DRIVER"]).pullbackSimulatorGet(name.encode())

@ti.kernel
def total(n: int) -> int:
    result = 0
    for i in range(n):
        result += i
    return result
"""
ON_GPU, ON_CPU = "[Pullback] Kernels run on ", "[Pullback] Kernels run on the CPU, since "


@pytest.fixture
def run(tmp_path):
    def run(script, succeeds=True, **environment):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        defaults = {"TI_ARCH": "", "TI_ENABLE_FALLBACK": "", "PULLBACK_CACHE_DIR": "", "OPENBLAS_NUM_THREADS": "1"}
        done = run_python("script.py", folder=tmp_path, **CUDA | defaults | environment)
        assert (done.returncode == 0) == succeeds, done.stderr
        return done

    return run


def test_the_device_is_announced_once(run):
    done = run("""
        for arch in (ti.cuda, ti.gpu, [ti.vulkan, ti.cuda, ti.cpu]):
            ti.init(arch=arch)
            print(total(10), on_gpu())
    """)
    (line,) = done.stderr.splitlines()
    assert done.stdout == "45 True\n" * 3 and line.startswith(ON_GPU) and "CPU" not in line


def test_a_list_that_has_the_cpu_needs_no_fallback(run):
    script = """
        for arch in ([ti.cpu, ti.cuda], [ti.cuda, ti.cpu]):
            ti.init(arch=arch, enable_fallback=False)
            print(total(10), on_gpu())
    """
    assert run(script).stdout == "45 False\n45 True\n"
    assert run(script, PULLBACK_CUDA_DRIVER="absent.so").stdout == "45 False\n45 False\n"


def simulating(name, value, cause):
    return pytest.param({f"PULLBACK_SIMULATOR_{name}": value}, cause, marks=simulated, id=f"{name}={value}")


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        pytest.param({"PULLBACK_CUDA_DRIVER": "absent.so"}, "driver cannot be loaded (absent.so", id="absent"),
        pytest.param({"PULLBACK_CUDA_DRIVER": ctypes.util.find_library("m")}, "is not NVIDIA's driver", id="libm"),
        simulating("VERSION", "11080", "for CUDA 11.8 but must be for 12.0"),
        simulating("DEVICES", "0", "finds no GPU"),
        simulating("CAPABILITY", "70", "capability 7.0 but 7.5"),
        simulating("MEMORY", "1000", "cannot allocate"),
        simulating("FAULT", "arithmetic", "self-test: arithmetic in f32"),
        simulating("FAULT", "atomics", "failed Pullback's self-test"),
    ],
)
def test_a_gpu_that_cannot_be_used_gives_its_cause(run, environment, cause):
    done = run(
        """
        for _ in range(2):
            ti.init(arch=ti.cuda)
            print(total(10), not on_gpu())
        for allowed, variable in ((False, "1"), (True, "0")):
            os.environ["TI_ENABLE_FALLBACK"] = variable
            try:
                ti.init(arch=ti.cuda, enable_fallback=allowed)
            except pullback.Unsupported as error:
                print(error)
        """,
        **environment,
    )
    (line,) = done.stderr.splitlines()
    assert line.startswith(ON_CPU) and cause in line
    lines = done.stdout.splitlines()
    assert lines[:2] == ["45 True"] * 2 and [cause in each for each in lines[2:]] == [True] * 2


@simulated
def test_only_a_passed_self_test_is_remembered_and_only_for_its_driver(run, tmp_path):
    def kernels_run(**environment):
        script = "ti.init(arch=ti.cuda)\nprint(simulated('kernels_run'))"
        return int(run(script, PULLBACK_CACHE_DIR=str(tmp_path / "cache"), **environment).stdout)

    assert kernels_run(PULLBACK_SIMULATOR_FAULT="arithmetic") > 0
    assert kernels_run() > 0
    assert kernels_run() == 0
    assert kernels_run(PULLBACK_SIMULATOR_VERSION="12040") > 0


def test_ptx_is_cached_on_disk(run, tmp_path):
    def entries():
        script = "ti.init(arch=ti.cuda, enable_fallback=False)\nprint(total(10))"
        assert run(script, PULLBACK_CACHE_DIR=str(tmp_path / "cache")).stdout == "45\n"
        files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        return {path: path.stat().st_ino for path in files if b".entry pullback_kernel" in path.read_bytes()}

    first = entries()
    # An entry that was written again would be a new file.
    assert len(first) >= 3 and entries() == first


def test_the_driver_is_not_loaded_until_it_is_asked_for(run):
    done = run("""
        for arch in (ti.cpu, ti.cuda):
            ti.init(arch=arch)
            print(total(10), "libcuda" in open("/proc/self/maps").read())
    """)
    assert done.stdout == "45 False\n45 True\n"


def test_a_forked_child_is_told_to_spawn_and_can_use_the_cpu(run):
    done = run("""
        ti.init(arch=ti.cuda, enable_fallback=False)
        x = ti.field(int, 4)

        @ti.kernel
        def count():
            for i in x:
                x[i] += 1
            print("counted")

        for reinitialises in (False, True):
            for _ in range(8):
                count()
            sys.stdout.flush()
            if os.fork() == 0:
                uses = [count, x.to_numpy, lambda: x[0], ti.sync, lambda: ti.field(int, 3).fill(1)]
                uses.append(lambda: ti.init(arch=ti.cuda, enable_fallback=False))
                for use in uses:
                    try:
                        use()
                    except pullback.Unsupported as error:
                        print("spawn" in str(error), file=sys.stderr, end=" ")
                if reinitialises:
                    ti.init(arch=ti.cpu)
                    print(total(10), file=sys.stderr)
                sys.exit()
            assert os.wait()[1] == 0
        print(x.to_numpy())
    """)
    assert done.stdout == "counted\n" * 16 + "[16 16 16 16]\n"
    assert done.stderr.splitlines()[-1] == "True " * 12 + "45"


PENDING = """
    ti.init(arch=ti.cuda, enable_fallback=False, check_out_of_bound=True)
    x = ti.field(int, 4)

    @ti.kernel
    def store(i: int):
        print("storing at", i)
        x[i] = 1

    store(1)
"""


def test_prints_that_are_pending_at_exit_are_shown(run):
    assert run(PENDING).stdout == "storing at 1\n"


def test_an_error_that_is_pending_at_exit_is_shown(run):
    done = run(PENDING + "    store(9)\n    store(2)", succeeds=False)
    assert done.stdout == "storing at 1\nstoring at 9\n" and "OutOfRange" in done.stderr


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_shows_what_is_pending_at_its_exit(run, method):
    work = "def work():" + PENDING + "    store(9)\n"
    start = f"""
        import multiprocessing
        if __name__ == "__main__":
            worker = multiprocessing.get_context("{method}").Process(target=work)
            worker.start()
            worker.join()
            print("exit", worker.exitcode)
        """
    done = run(work + textwrap.dedent(start))
    assert done.stdout == "storing at 1\nstoring at 9\nexit 1\n" and done.stderr.count("OutOfRange") == 1


@simulated
def test_a_program_that_never_waits_gives_back_what_it_drops(run):
    done = run(
        """
        ti.init(arch=ti.cuda, enable_fallback=False)
        most = 0
        for length in range(1000, 40_000, 300):
            ti.ndarray(ti.f32, length).fill(1)
            most = max(most, simulated("bytes_allocated"))
        print(most)
        """,
        PULLBACK_SIMULATOR_MEMORY=str(4 << 20),
    )
    assert 160_000 < int(done.stdout) < 1 << 20
