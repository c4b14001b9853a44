"""The engine's compiled loops. They are optional: without a compiler the engine runs on NumPy alone."""

from pathlib import Path

from setuptools import Extension, setup

LOOPS = Path("src/netfit/inference_engine/loops")

setup(
    ext_modules=[
        Extension(
            "netfit.inference_engine._loops",
            sources=sorted(path.as_posix() for path in LOOPS.glob("*.c")),
            depends=sorted(path.as_posix() for path in LOOPS.glob("*.h")),
            extra_compile_args=["-O3", "-g0", "-fvisibility=hidden", "-fno-math-errno", "-fno-trapping-math"],
            libraries=["m"],
            optional=True,
        )
    ]
)
