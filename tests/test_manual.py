"""The examples in the README and the manual, run against an installed tree, and their links.

- A page's `python` blocks are one program, which prints what the comment after each `print` says.
- A `cpp` block is a whole program, which succeeds and prints what the comment at its end says.
- A page's `sh` blocks are one script, which succeeds. A command marked `# fails` must fail.
- CONTRIBUTING.md quotes the source instead, and its blocks must still be found there.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("PULLBACK_BUILD_DIR", ROOT / "build"))
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("[de]*/**/*.md"))]
# These are steps of .ci/run, or take minutes.
NOT_RUN = ("make ", "pip ", ".venv/bin/python tests/")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^ *```{language}\n(.*?)```", read(page), re.DOTALL | re.MULTILINE)


def commands(page):
    return [line for line in "".join(blocks(page, "sh")).splitlines() if not line.startswith(NOT_RUN)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    subprocess.run(["cmake", "--install", BUILD, "--component", "sdk", "--prefix", folder / "pullback-sdk"], check=True)
    return folder


@pytest.fixture
def shell(home, tmp_path):
    def run(script):
        environment = os.environ | {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT / "python"),
            "PULLBACK_THREADS": "1",
        }
        command = ["bash", "-ec", f"source ~/pullback-sdk/set_env.sh\n{script}"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_examples_print_what_they_say(shell, tmp_path, page):
    code = "\n".join(blocks(page, "python"))
    (tmp_path / "manual.py").write_text(code, encoding="utf-8")
    expected = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    # PyTorch's forward mode uses a part of itself that it has deprecated.
    assert (
        shell("python -W error -W 'ignore:`torch.jit.script` is deprecated' manual.py").splitlines() == expected != []
    )


@pytest.mark.parametrize(
    "code", [pytest.param(code, id=f"{page}-{n}") for page in PAGES for n, code in enumerate(blocks(page, "cpp"))]
)
def test_cpp_examples_are_programs_that_check_themselves(shell, tmp_path, code):
    (tmp_path / "program.cc").write_text(code, encoding="utf-8")
    expected = re.findall(r"^// (.*)", code.rpartition("}")[2], re.MULTILINE)
    assert expected or "assert(" in code
    build = "g++ -std=c++20 -Wall -Wextra -Werror program.cc $(pkg-config --cflags --libs pullback-{acl,kernels})"
    assert shell(f"{build}; ./a.out").split() == " ".join(expected).split()


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_shell_examples_succeed(shell, tmp_path, page):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    if page == "docs/command.md":
        (tmp_path / "modulate_gradient").symlink_to(BUILD / "examples/aclnn/modulate_gradient")
    shell("\n".join(re.sub(r"^(.*?) +# fails.*", r"if \1; then exit 1; fi", line) for line in commands(page)))


@pytest.mark.parametrize("language", ["sh", "python", "cpp"])
def test_the_chinese_readme_has_the_same_examples(language):
    def code_of(page):
        return [re.sub(r" +# \w.*", "", code) if language == "sh" else code for code in blocks(page, language)]

    assert code_of("README.zh.md") == code_of("README.md") != []


def test_the_chinese_readme_has_the_same_figures_and_links():
    def facts(page):
        prose = re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)
        return sorted(re.findall(r"\]\((?!README)[^)]*\)|\d+(?:[.,]\d+)*", prose))

    assert facts("README.zh.md") == facts("README.md")


def test_what_the_guide_for_contributors_quotes_is_in_the_source():
    paths = [path for top in ("src", "python") for path in (ROOT / top).rglob("*") if path.suffix in (".cc", ".h")]
    source = "".join("".join(path.read_text(encoding="utf-8").split()) for path in paths)
    quotes = blocks("CONTRIBUTING.md", "cpp")
    assert len(quotes) >= 3
    assert [quote for quote in quotes if "".join(quote.split()) not in source] == []


@pytest.mark.parametrize("page", [*PAGES, "README.zh.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    broken = []
    for path, heading in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        titles = re.findall(r"^#+ (.*)", read(target), re.MULTILINE) if heading and target.is_file() else []
        anchors = ["", *(re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles)]
        if not target.exists() or heading not in anchors:
            broken.append(f"{path}#{heading}")
    assert broken == []
