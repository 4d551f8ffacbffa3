"""Builds the stand-in, and keeps each product in the user's cache under a digest of its sources."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
EMULATOR = ROOT / "tests/cuda/emulator"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "probe-stand-in-gpu")
# A folder with JAX's CUDA plugin. Installed beside JAX, it would complain in every other test.
JAX_PLUGIN = os.environ.get("PROBE_TEST_JAX_CUDA")

# TensorFlow lists no GPU unless it can open all of these. Each is a link to the one library.
_LIBRARIES = (
    *("cuda.so.1", "cudart.so.12", "nvidia-ml.so.1", "cublas.so.12", "cublasLt.so.12"),
    *("cudnn.so.9", "cufft.so.11", "cusolver.so.11", "cusparse.so.12"),
)
_HEADERS = ("cuda", "cuda/libcudacxx", "cuda/nvml", "cudnn")
_NVML_NOT_SUPPORTED = 3


def driver(csrc: Path = ROOT / "csrc", flags: Sequence[str] = ("-O2",)) -> Path:
    """The library, with the kernels in `csrc` compiled into it under `flags`."""
    objects = [_entry_points(), _threads(flags)]

    def link(folder: Path) -> None:
        # TensorFlow exports trampolines under the driver's names; -Bsymbolic keeps clear of them.
        options = ["-shared", "-Wl,-Bsymbolic,-soname,libcuda.so.1", *flags, f"-I{csrc}"]
        _compile(*options, EMULATOR / "kernels.cc", *objects, "-o", folder / "driver.so")

    sources = _files(EMULATOR, csrc / "core", csrc / "cuda")
    return _cached("driver", [*sources, *map(str, objects)], link) / "driver.so"


def environment(gpus: int = 1, trace: bool = False) -> dict[str, str]:
    """The variables under which a new process finds the stand-in in place of CUDA."""
    toolkit = _toolkit()
    xla_flags = [
        f"--xla_gpu_cuda_data_dir={toolkit}",
        "--xla_gpu_autotune_level=0",
        "--xla_gpu_force_compilation_parallelism=1",
        # Triton's kernels use the tensor cores' instructions, which have no translation.
        "--xla_gpu_enable_triton_gemm=false",
        "--xla_disable_hlo_passes=triton-softmax-rewriter",
        "--xla_gpu_enable_command_buffer=-CONDITIONAL",  # the stand-in's graphs cannot branch
        os.environ.get("XLA_FLAGS", ""),
    ]
    translate = ["env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.stand_in_gpu.ptx"]
    for_jax = [HERE / "site", Path(JAX_PLUGIN)] if JAX_PLUGIN else []
    return {
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", toolkit / "lib"),
        "PATH": _before("PATH", toolkit / "bin"),
        "PYTHONPATH": _before("PYTHONPATH", ROOT, *for_jax),
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "XLA_FLAGS": " ".join(xla_flags),
        "TF_MIN_GPU_MULTIPROCESSOR_COUNT": "1",
        "STAND_IN_GPUS": str(gpus),
        "STAND_IN_TRACE": str(int(trace)),
        "STAND_IN_KERNELS": str(_cached("kernels", _files(HERE / "ptx"), lambda folder: None)),
        "STAND_IN_TRANSLATE": shlex.join(translate),
    }


@functools.cache
def tensorflow_folder() -> Path:
    """Its wheel has CUDA's headers."""
    return Path(importlib.util.find_spec("tensorflow").origin).parent


def _toolkit() -> Path:
    library = driver()
    nvcc = _output("nvcc", "--dryrun", "-c", "none.cu")
    nvvm = Path(re.search(r"^#\$ TOP=(.*)", nvcc, re.MULTILINE)[1], "nvvm")

    def lay_out(folder: Path) -> None:
        shutil.copytree(HERE / "toolkit", folder / "bin")
        for name in ("lib", "nvvm"):
            (folder / name).mkdir()
        (folder / "nvvm/libdevice").symlink_to(nvvm / "libdevice")
        for name in _LIBRARIES:
            (folder / f"lib/lib{name}").symlink_to(library)

    return _cached("toolkit", [*_files(HERE / "toolkit"), str(library), str(nvvm)], lay_out)


def _entry_points() -> Path:
    tensorflow = tensorflow_folder()

    def build(folder: Path) -> None:
        # As one unit, since parsing the headers takes most of the time.
        sources = sorted((HERE / "driver").glob("*.cc"))
        (folder / "all.cc").write_text("".join(f'#include "{path}"\n' for path in sources))
        (folder / "lacking.c").write_text(_lacking_entry_points(tensorflow))
        headers = [
            f"-isystem{tensorflow}/include/third_party/gpus/{name}/include" for name in _HEADERS
        ]
        _output("gcc", "-fPIC", "-c", folder / "lacking.c", "-o", folder / "lacking.o")
        _compile("-O1", "-r", *headers, "all.cc", "lacking.o", "-o", "all.o", cwd=folder)

    sources = _files(HERE / "driver", HERE / "ptx/thread.h", *EMULATOR.glob("[kt]*.h"))
    return _cached("entry-points", [*sources, str(tensorflow)], build) / "all.o"


def _lacking_entry_points(tensorflow: Path) -> str:
    """C for all that TensorFlow may look up, as weak functions that end the process."""
    symbols = _output("nm", "-D", tensorflow / "libtensorflow_framework.so.2")
    lines = ["void StandInLacks(const char*);"]
    for name in sorted(set(re.findall(r" T ((?:cu|nvml)\w+)", symbols))):
        # NVML only describes a card, and a real one too may decline to.
        is_query = name.startswith("nvml")
        body = f"return {_NVML_NOT_SUPPORTED};" if is_query else f'StandInLacks("{name}");'
        lines.append(f"__attribute__((weak)) int {name}() {{ {body} }}")
    return "\n".join(lines)


def _threads(flags: Sequence[str]) -> Path:
    def build(folder: Path) -> None:
        _compile(*flags, "-c", EMULATOR / "threads.cc", "-o", folder / "threads.o")

    return _cached("threads", [*sorted(EMULATOR.glob("threads.*")), *flags], build) / "threads.o"


def _cached(name: str, inputs: Iterable[Path | str], make: Callable[[Path], None]) -> Path:
    digest = hashlib.sha256()
    for item in [Path(__file__), *inputs]:
        digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
    folder = CACHE / f"{name}-{digest.hexdigest()[:16]}"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE) as scratch:
            made = Path(scratch, name)
            made.mkdir()
            make(made)
            try:
                made.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise another process was quicker
                    raise
    return folder


def _files(*places: Path) -> list[Path]:
    found = (path for place in places for path in [place, *place.glob("*")])
    return sorted(path for path in found if path.is_file())


def _compile(*arguments: object, cwd: Path | None = None) -> None:
    command = ["g++", "-fPIC", "-mf16c", "-fno-semantic-interposition", f"-I{EMULATOR}", *arguments]
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


def _output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True)


def _before(variable: str, *paths: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))
