"""Builds the compiled kernels, for metrics and for images. Everything else is in pyproject.toml."""

from glob import glob

from Cython.Build import cythonize
from setuptools import Extension, setup

kernels = Extension(
    "estimator._metrics",
    ["estimator/_metrics.pyx"],
    include_dirs=["estimator/_native"],
    depends=sorted(glob("estimator/_native/*.h") + glob("estimator/_native/*.pxi")),
    # No -march: simd.h builds each instruction set and picks one at run time.
    # -fexceptions lets an error thrown inside MXNet pass through our frames to its engine.
    extra_compile_args=["-O3", "-fopenmp-simd", "-fno-trapping-math", "-fexceptions"],
)
pixels = Extension(
    "estimator.data._pixels", ["estimator/data/_pixels.pyx"], extra_compile_args=["-O3"]
)

setup(ext_modules=cythonize([kernels, pixels], build_dir="build"))
