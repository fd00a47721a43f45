"""Builds the compiled module. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "raydata_feed._native",
            sources=sorted(glob("raydata_feed/native/**/*.c", recursive=True)),
            depends=sorted(glob("raydata_feed/native/**/*.h", recursive=True)),
            include_dirs=["raydata_feed/native"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O3", "-std=gnu11", "-Wall", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
