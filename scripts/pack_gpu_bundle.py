"""Packs wheels, tests, benchmarks and gpu_run in dist/. build-gpu-bundle.sh runs this with Python 3.12."""

import argparse
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MIB = 2**20
LIMIT = 64 * MIB
TESTS = "python/tests/", "examples/", "conftest.py", "pyproject.toml"
# Taichi links these, and a server may lack them.
X11 = "libX11.so.6", "libxcb.so.1", "libXau.so.6", "libXdmcp.so.6", "libbsd.so.0", "libmd.so.0"


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def download(folder: Path, *arguments: str | Path) -> None:
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--only-binary=:all:"]
    subprocess.run([*pip, "--dest", folder, *arguments], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", help="Pullback's wheel, or `taichi`, which is too large to share a bundle with it")
    subject = parser.parse_args().subject
    is_peer = subject == "taichi"
    bundle = ROOT / "dist" / ("gpu-bundle-taichi" if is_peer else "gpu-bundle")
    shutil.rmtree(bundle, ignore_errors=True)

    listing = git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    sources = [name for name in listing.split("\0") if (ROOT / name).is_file()]
    for name in sources:
        if name.startswith(("scripts/gpu_run/", "bench/kernels/", *(() if is_peer else TESTS))):
            copy = bundle / name.removeprefix("scripts/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy)
    (bundle / "COMMIT").write_text(git("describe", "--always", "--dirty"))
    if is_peer:
        download(bundle / "wheels", "--group", f"{ROOT}/pyproject.toml:gpu-bundle-taichi")
        # There is no room for it beside Taichi, so the machine must have its own.
        next(bundle.glob("wheels/numpy-*.whl")).unlink()
        (bundle / "x11").mkdir()
        for library in (path for name in X11 for path in Path("/usr/lib/x86_64-linux-gnu").glob(name)):
            shutil.copy(library, bundle / "x11")
    else:
        download(bundle / "wheels", subject, "--group", f"{ROOT}/pyproject.toml:gpu-bundle")

    size = size_of(bundle.rglob("*"))
    total = size + size_of(ROOT / name for name in sources)
    if total > LIMIT:
        wheels = "".join(f"\n{size_of([path]) / MIB:6.1f} {path.name}" for path in sorted(bundle.glob("wheels/*")))
        shutil.rmtree(bundle)
        sys.exit(f"error: the bundle and the sources have {total / MIB:.1f} MiB, more than {LIMIT // MIB}:{wheels}")
    print(f"The bundle has {size / MIB:.1f} MiB, and with the sources {total / MIB:.1f} of {LIMIT // MIB}.")
    print(f"On the machine with the GPU, run: python3 {bundle.relative_to(ROOT)}/gpu_run")


if __name__ == "__main__":
    main()
