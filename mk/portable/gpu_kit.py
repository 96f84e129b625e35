"""Packs the portable wheel, the GPU suite and the benchmark for a host with nothing installed.

It runs on the Python of the conda environment that the programs were built in.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from bundle import PREFIX, copy_licences, run_module

SIZE_MAX = 50 << 20
PYTEST = """pytest _pytest py.py pluggy iniconfig packaging pygments
    exceptiongroup tomli typing_extensions.py"""
SOURCES = {
    "tests/python": "conftest.py support.py gpu_support.py test_gpu.py test_gpu_frameworks.py",
    "tests/gpu": "cuda_support.py cuda_exporters.py README.md",
}


def add_program(program: Path, folder: Path, kit: Path) -> None:
    """With the libraries that it takes from the environment."""
    folder.mkdir(exist_ok=True)
    copy = shutil.copy(program, folder)
    environment = os.environ | {"LD_LIBRARY_PATH": f"{PREFIX}/lib"}
    needs = subprocess.check_output(["ldd", copy], env=environment, text=True)
    for library in map(Path, re.findall(rf"=> ({re.escape(str(PREFIX))}\S+)", needs)):
        shutil.copy(library, kit / "lib")
        copy_licences(library.resolve(), kit / "licences")
    subprocess.run([PREFIX / "bin/patchelf", "--set-rpath", "$ORIGIN/../lib", copy], check=True)


def add_python(wheel: Path, kit: Path) -> None:
    shutil.copy(wheel, kit)
    run_module("wheel", "unpack", "--dest", kit, wheel)
    next(each for each in kit.glob("tensord-*") if each.is_dir()).rename(kit / "python")
    packages = Path(sysconfig.get_path("purelib"))
    for name in PYTEST.split():
        # Each package's metadata has its licence.
        for path in packages / name, *packages.glob(f"{name.removesuffix('.py')}-*.dist-info"):
            if path.is_dir():
                ignored = shutil.ignore_patterns("__pycache__", "direct_url.json")
                shutil.copytree(path, kit / "python" / path.name, ignore=ignored)
            else:
                shutil.copy(path, kit / "python")
    for folder, names in SOURCES.items():
        (kit / folder).mkdir(parents=True)
        for name in names.split():
            shutil.copy(Path(folder, name), kit / folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--wheel", type=Path, required=True)
    parser.add_argument("--driver", type=Path, required=True)
    parser.add_argument("--programs", type=Path, nargs="+", required=True)
    options = parser.parse_args()

    name = options.archive.name.removesuffix(".tar.gz")
    with tempfile.TemporaryDirectory() as work:
        kit = Path(work, name)
        (kit / "lib").mkdir(parents=True)
        for program in options.programs:
            add_program(program, kit / "bin", kit)
        add_program(options.driver, kit / "test-driver", kit)
        add_python(options.wheel, kit)
        shutil.copy("LICENSE", kit)
        shutil.copy("tests/gpu/kit/bench.sh", kit)
        shutil.copy("tests/gpu/kit/run.sh", kit / "run")
        shutil.make_archive(str(options.archive.parent / name), "gztar", work, name)
    size = options.archive.stat().st_size
    print(f"{options.archive}: {size / (1 << 20):.1f} MiB")
    if size >= SIZE_MAX:
        sys.exit(f"the kit must stay under {SIZE_MAX >> 20} MiB")


if __name__ == "__main__":
    main()
