"""Install bayeskme as a user does, into empty environments, and run the README's first example."""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import Distribution
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]


def requirement(source: str, folder: Path) -> str:
    """A wheel of the working tree, built by way of its source archive, or the last commit's URL."""
    if source == "git":
        return f"bayeskme @ git+{ROOT.as_uri()}"
    subprocess.run([*UV, "build", "--python", sys.executable, "-o", folder, ROOT], check=True)
    return str(next(folder.glob("*.whl")))


def check_files(environment: Path) -> None:
    """The package is installed with its type marker, and nothing is installed beside it."""
    metadata = next(environment.glob("lib/*/site-packages/bayeskme-*.dist-info"))
    files = {str(file) for file in Distribution.at(metadata).files}
    strays = {file.split("/")[0] for file in files} - {"bayeskme", metadata.name}
    if strays:
        sys.exit(f"Installed beside the package: {sorted(strays)}")
    if "bayeskme/py.typed" not in files:
        sys.exit("py.typed is not installed")


def check(source: str, python: str, folder: Path) -> None:
    environment = folder / "environment"
    subprocess.run([*UV, "venv", "--no-project", "--python", python, environment], check=True)
    install = [*UV, "pip", "install", "--python", environment, requirement(source, folder)]
    subprocess.run(install, check=True)
    check_files(environment)
    example = re.search(r"(?ms)^```python$(.*?)^```$", (ROOT / "README.md").read_text("utf-8"))[1]
    # The example does not reach `bk.learning`, which loads on first use. -I hides the checkout.
    code = f"import matplotlib; matplotlib.use('Agg')\n{example}\nimport bayeskme.learning"
    subprocess.run([environment / "bin" / "python", "-I", "-c", code], cwd=folder, check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sources", nargs="+", choices=["wheel", "git"], required=True)
    parser.add_argument("--pythons", nargs="+", required=True)
    arguments = parser.parse_args()
    for python, source in product(arguments.pythons, arguments.sources):
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            check(source, python, Path(folder))
        print(f"ok {time.perf_counter() - start:5.1f} s  {source} on {python}", flush=True)
