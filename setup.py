"""Builds the wheel's compiled parts with make: the extension module, tensord and tensorctl."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class BuildWithMake(build_ext):
    def build_extension(self, extension: Extension) -> None:
        build = os.environ.get("TENSORD_BUILD", "build")
        command = ["make", f"BUILD={build}", "VARIANT=", f"PYTHON={sys.executable}", "python"]
        if subprocess.run(command, cwd=ROOT, check=False).returncode != 0:
            sys.exit("tensord did not build: docs/install.md lists the packages that it needs")
        built = ROOT / build / "python" / "tensord"
        module = Path(self.get_ext_fullpath(extension.name))
        shutil.copytree(built / "bin", module.parent / "bin", dirs_exist_ok=True)
        shutil.copy(built / module.name, module)


setup(
    version=re.search(r"^VERSION := (\S+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1],
    ext_modules=[Extension("tensord._native", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildWithMake},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
