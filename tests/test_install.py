"""The installed tree, used as its users use it: after a move, and from a path with spaces."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("PULLBACK_BUILD_DIR", ROOT / "build"))
EXAMPLE = ROOT / "examples" / "aclnn"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("install")
    subprocess.run(["cmake", "--install", BUILD, "--component", "sdk", "--prefix", folder / "first"], check=True)
    return (folder / "first").rename(folder / "moved here")


class Shell:
    """Runs bash in a scratch folder, after sourcing the tree's set_env.sh, and returns what it printed."""

    def __init__(self, prefix: Path, folder: Path) -> None:
        self.prefix = prefix
        self.folder = folder

    def __call__(self, script: str, source: str = "") -> str:
        (self.folder / "source.cc").write_text(source)
        command = ["bash", "-euc", f'source "$0/set_env.sh"; {script}', self.prefix, EXAMPLE]
        run = subprocess.run(command, cwd=self.folder, capture_output=True, text=True, timeout=300)
        assert run.returncode == 0, run.stdout + run.stderr
        return run.stdout


@pytest.fixture
def shell(prefix: Path, tmp_path: Path) -> Shell:
    return Shell(prefix, tmp_path)


INCLUDE = '-I"$ASCEND_HOME_PATH/include"'
LIBRARIES = '-L"$ASCEND_HOME_PATH/lib64"'
STRICT = "-Wall -Wextra -pedantic-errors -Werror"
BUILDS = {
    "plain": f'g++ -std=c++17 "$1/modulate_gradient.cc" {INCLUDE} {LIBRARIES} -lascendcl -lopapi -lnnopbase -o program',
    # pkg-config escapes the spaces in what it prints, and eval reads those escapes.
    "pkg-config": """eval "g++ -std=c++17 '$1/modulate_gradient.cc' $(pkg-config --cflags --libs pullback-acl)" \
        -o program""",
    "find_package": 'cmake -S "$1" -B . -G Ninja; cmake --build .; mv modulate_gradient program; unset LD_LIBRARY_PATH',
}


@pytest.mark.parametrize("build", BUILDS)
def test_the_example_builds_and_passes(shell: Shell, build: str) -> None:
    output = shell(f"{BUILDS[build]}; ./program; ASCEND_LAUNCH_BLOCKING=1 ./program")
    assert re.findall(r"(grad_\w+) .* ok$", output, re.MULTILINE) == ["grad_input", "grad_scale", "grad_shift"] * 2


def test_the_command_is_on_the_path_and_finds_the_libraries_of_its_tree(shell: Shell, prefix: Path) -> None:
    output = shell("""unset LD_LIBRARY_PATH; pullback info; ldd "$(command -v pullback)"
        pullback run aclnnMhcPost x=bfloat16:2x4x16 -o case; pullback compare case out=case/out.npy""")
    assert f"libraries: {prefix}/lib64\n" in output
    assert "out ok" in output
    assert "LLVM" not in output
    assert "python" not in output


def test_the_aclnn_library_needs_neither_llvm_nor_python(shell: Shell) -> None:
    output = shell('unset LD_LIBRARY_PATH; ldd "$ASCEND_HOME_PATH/lib64/libopapi.so"')
    assert "libc.so" in output
    assert re.findall("LLVM|python|not found", output) == []


@pytest.mark.parametrize(
    ("header", "libraries"),
    [
        ("aclnn_modulate.h", "-lopapi_nn -lnnopbase -lacl_rt"),
        ("aclnnop/level2/aclnn_modulate.h", "-lopapi_math -lopapi_transformer -lascendcl"),
        ("aclnnop/aclnn_modulate.h", '"$ASCEND_HOME_PATH"/lib64/lib{opapi,ascendcl,nnopbase}.so'),
    ],
)
def test_upstream_spellings(shell: Shell, header: str, libraries: str) -> None:
    source = f"""
        #include <cstdio>
        #include "acl/acl.h"
        #include "{header}"
        #define ACLNN_ERR_PARAM_NULLPTR 161001
        #ifdef ACLNN_SUCCESS
        #error "programs define this themselves, so the usual headers must not"
        #endif
        #include "opdev/op_errno.h"
        int main() {{ std::printf("%d %d", aclInit(nullptr), aclnnModulate(nullptr, 0, nullptr, nullptr)); }}
    """
    folders = f"{INCLUDE} {INCLUDE}/aclnn {INCLUDE}/aclnnop"
    assert shell(f"g++ {STRICT} source.cc {folders} {LIBRARIES} {libraries}; ./a.out", source) == "0 161001"


def test_every_header_stands_alone_and_the_runtime_ones_are_c(shell: Shell) -> None:
    shell(
        f"""here="$ASCEND_HOME_PATH/include"
        for header in "$here"/acl/*.h "$here/securec.h"; do
          gcc -std=c99 {STRICT} -fsyntax-only -x c source.cc -include "$header"
        done
        for header in "$here"/aclnn/*.h "$here"/aclnnop/*.h; do
          g++ -std=c++11 {STRICT} -fsyntax-only {INCLUDE} source.cc -include "$header"
        done""",
        "int main(void) { return 0; }",
    )


def exports(shell: Shell, library: str) -> set[str]:
    listing = shell(f'nm --dynamic --defined-only --extern-only --demangle "$ASCEND_HOME_PATH/lib64/lib{library}.so"')
    return {line.split(maxsplit=2)[2] for line in listing.splitlines()}


@pytest.mark.parametrize("library", ["ascendcl", "nnopbase", "opapi"])
def test_the_aclnn_library_exports_what_its_headers_declare(shell: Shell, prefix: Path, library: str) -> None:
    text = "".join(path.read_text() for path in (prefix / "include").glob("acl*/*.h"))
    declared = set(re.findall(r"\b(acl\w+(?=\()|Acl\w+(?=[,;]))", text))
    assert len(declared) > 100
    assert exports(shell, library) == declared


@pytest.mark.parametrize(("library", "headers"), [("pullback", "*.h"), ("pullback_kernels", "**/*.h")])
def test_a_cpp_library_exports_only_what_its_headers_declare(
    shell: Shell, prefix: Path, library: str, headers: str
) -> None:
    text = "".join(path.read_text() for path in (prefix / "include/pullback").glob(headers))
    declared = set(re.findall(r"\w+", re.sub("//.*", "", text)))
    names = {re.sub(r"^[a-z ]+ for |[\[(].*", "", symbol) for symbol in exports(shell, library)}
    assert len(names) > 30
    assert {name for name in names if not name.startswith("pullback::")} == set()
    assert {name for name in names if not declared.issuperset(re.findall(r"\w+", name))} == set()
    assert set(re.findall(r'#include [<"](\w+)/', text)) == {"pullback"}


def write_cmake_project(shell: Shell, library: str) -> None:
    (shell.folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(User CXX)
        find_package(Pullback 0.1 REQUIRED)
        add_executable(user source.cc)
        target_link_libraries(user {library})
    """)


def test_the_cpp_operators_through_both_packages(shell: Shell) -> None:
    source = """
        #include <cstdio>
        #include <pullback/pullback.h>
        int main() {
          const float grad_y[] = {1, 2, 3, 4, 5};
          float grad_x[4];
          pullback::pad_backward({{grad_y, {5}}, {2, -1}, pullback::PadMode::Replicate, {grad_x, {4}}});
          std::printf("%g %g %g %g;", grad_x[0], grad_x[1], grad_x[2], grad_x[3]);
        }
    """
    write_cmake_project(shell, "Pullback::pullback")
    script = """eval "g++ -std=c++20 source.cc $(pkg-config --cflags --libs pullback)"
        (cmake -B . -G Ninja && cmake --build .) >&2; ./a.out; ./user"""
    assert shell(script, source) == "6 4 5 0;" * 2


def test_kernels_through_both_packages(shell: Shell) -> None:
    source = """
        #include <cstdio>
        #include <pullback/kernels.h>
        using namespace pullback::kernels;
        int main() {
          const Runtime runtime;
          const auto x = runtime.field<float>("x", {2}, {.needs_grad = true});
          const auto y = runtime.field<float>("y", {3}, {.needs_grad = true});
          const auto loss = runtime.field<float>("loss", {}, {.needs_grad = true});
          const auto squares = runtime.kernel("squares", [&] {
            parallel_for(y, [&](Int i) { loss() += y(i) * y(i); });
          });
          x.copy_from({3, 5});
          runtime.tape(loss, [&] {
            pad({.x = x, .pads = {1, 0}, .mode = pullback::PadMode::Replicate, .y = y});
            squares();
          });
          std::printf("%g %g %g ", loss.get(), x.grad().get({0}), x.grad().get({1}));
          try { x.get({2}); } catch (const pullback::OutOfRange&) { std::printf("refused;"); }
        }
    """
    write_cmake_project(shell, "Pullback::pullback_kernels")
    script = f"""eval "g++ -std=c++20 {STRICT} source.cc $(pkg-config --cflags --libs pullback-kernels)"
        (cmake -B . -G Ninja && cmake --build .) >&2; ./a.out; unset LD_LIBRARY_PATH; ./user"""
    assert shell(script, source) == "43 12 10 refused;" * 2
