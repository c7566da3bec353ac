"""Runs aarch64 LiteRT under QEMU, from the parts that `make test-runtimes` puts in build/runtimes/arm."""

import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.paths import ROOT

FOLDER = ROOT / "build/runtimes/arm"
_PART_NUMBERS = {"cortex-a72": 0xD08, "cortex-a76": 0xD0B}
CORES = tuple(_PART_NUMBERS)


def is_set_up():
    return (FOLDER / "wheels").is_dir()


def run_python(core, arguments, given, qemu_options=()):
    """What Python prints on that core, with the bytes `given` as its input."""
    system, libraries = FOLDER / "system", os.pathsep.join(map(str, FOLDER.glob("qemu/usr/lib/*-linux-gnu")))
    environment = {
        "LD_LIBRARY_PATH": libraries,
        "PYTHONHOME": str(system / "usr"),
        "PYTHONPATH": str(FOLDER / "wheels"),
        "OPENBLAS_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as root:
        _describe(core, Path(root))
        qemu = [FOLDER / "qemu/usr/bin/qemu-aarch64", "-cpu", core, "-L", root, "-U", "LD_LIBRARY_PATH", *qemu_options]
        command = [*qemu, system / "usr/bin/python3.11", "-S", *arguments]
        done = subprocess.run(command, input=given, capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def _describe(core, root):
    """QEMU prefers files under `root` to the host's. XNNPACK picks its kernels by these, and crashes on x86's."""
    for name in ("lib", "usr"):
        (root / name).symlink_to(FOLDER / "system" / name)
    for folder in (proc := root / "proc", cores := root / "sys/devices/system/cpu"):
        folder.mkdir(parents=True)
    identity = {"implementer": "0x41", "architecture": 8, "variant": "0x0", "part": hex(_PART_NUMBERS[core])}
    (proc / "cpuinfo").write_text(
        "processor: 0\n" + "".join(f"CPU {key}: {value}\n" for key, value in identity.items())
    )
    for name in ("kernel_max", "online", "possible", "present"):
        (cores / name).write_text("0\n")
