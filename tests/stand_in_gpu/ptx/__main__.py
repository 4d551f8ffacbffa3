"""python -m tests.stand_in_gpu.ptx KERNEL OUT.so -OLEVEL < IMAGE"""

import os
import subprocess
import sys
from pathlib import Path

from tests.stand_in_gpu.ptx.image import ptx_in
from tests.stand_in_gpu.ptx.instructions import Untranslatable
from tests.stand_in_gpu.ptx.kernel import translate

name, library, level = sys.argv[1:]
try:
    source = translate(ptx_in(sys.stdin.buffer.read()), name)
except Untranslatable as error:
    sys.exit(f"stand-in GPU: there is no translation of {error}")

unfinished = f"{library}.{os.getpid()}"
options = [level, "-w", "-fwrapv", "-mf16c", "-shared", "-fPIC", "-nostdlib", "-Wl,-Bsymbolic"]
options += ["-fvisibility-inlines-hidden", f"-I{Path(__file__).parent}"]
command = ["gcc", *options, "-xc++", "-", "-o", unfinished, "-lgcc"]
subprocess.run(command, input=source, text=True, check=True)
os.replace(unfinished, library)
