"""Each fault is caused for real, on the command's own processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import qtool
from qtool.model import Quantization
from tests.support.builder import Builder
from tests.support.paths import ROOT, SAMPLES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="causes the faults by Linux's means")

EARLIER = b"an earlier output"
QUANTIZE = ["quantize", "model.tflite", "--calibration", SAMPLES / "digits_calibration.npy", "--effort", "fast"]
QUANTIZE += ["-o", "out.tflite"]

# The real entry point, held up at the worst moment: with its output written and not yet renamed.
DRIVER = """
import hashlib, os, sys, tempfile, time
sys.path.insert(0, {root!r})

def hold(event, arguments):
    if event == "os.rename" and "out.tflite" in str(arguments[1]):
        tempfile.mkdtemp()
        with open("../held", "w") as file:
            print(os.getpid(), file=file)
        {action}

sys.addaudithook(hold)
if __name__ == "__main__":
    from qtool.cli.main import main
    {before}
    main()
"""
WAIT, STAY_IN_NATIVE_CODE = "time.sleep(60)", "hashlib.pbkdf2_hmac('sha512', b'', b'', 10**8)"
LIMIT_MEMORY = "import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 26,) * 2)"
WITH_AND_WITHOUT_FORK = pytest.mark.parametrize("before", ["pass", "del os.fork"], ids=["fork", "spawn"])


class Place:
    """A folder with an input and an earlier output, and a temporary folder to match."""

    def __init__(self, root):
        self.root, self.folder, self.scratch = root, root / "work", root / "tmp"
        self.folder.mkdir()
        self.scratch.mkdir()
        shutil.copy(SAMPLES / "digits.tflite", self.folder / "model.tflite")
        (self.folder / "out.tflite").write_bytes(EARLIER)

    def start(self, arguments, action="pass", before="pass", wrapper=(), **options):
        (self.root / "driver.py").write_text(DRIVER.format(root=str(ROOT), action=action, before=before))
        line = [*wrapper, sys.executable, self.root / "driver.py", *arguments]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        # As from a terminal: a test run started in the background would pass on an ignored SIGINT.
        options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        environment = os.environ | {"TMPDIR": str(self.scratch)}
        return subprocess.Popen(line, cwd=self.folder, env=environment, text=True, start_new_session=True, **options)

    def run(self, arguments, **options):
        with self.start(arguments, **options) as process:
            out, err = process.communicate(timeout=120)
        assert "Traceback" not in err or "--debug" in arguments
        return process.returncode, out, err

    @contextmanager
    def held(self, action=WAIT, before="pass"):
        """Yields the command and its child's process id. Afterwards the child must be gone."""
        note = self.root / "held"
        with self.start([*QUANTIZE, "--json"], action, before) as process:
            wait_until(lambda: process.poll() is not None or (note.exists() and note.read_text()))
            child = int(note.read_text())
            assert len(os.listdir(self.folder)) == 3
            yield process, child
        wait_until(lambda: not is_running(child))

    def assert_untouched(self):
        assert sorted(os.listdir(self.folder)) == ["model.tflite", "out.tflite"]
        assert (self.folder / "model.tflite").read_bytes() == (SAMPLES / "digits.tflite").read_bytes()
        assert (self.folder / "out.tflite").read_bytes() == EARLIER
        assert os.listdir(self.scratch) == []


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


def wait_until(condition):
    deadline = time.monotonic() + 50
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def available(*wrapper):
    if not shutil.which(wrapper[0]) or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip(f"{wrapper[0]} is not usable here")
    return wrapper


@WITH_AND_WITHOUT_FORK
def test_a_good_run_is_quiet_and_leaves_only_its_output(place, before):
    code, out, err = place.run([*QUANTIZE, "--json"], action="os.write(1, b'one'); os.write(2, b'two')", before=before)
    assert (code, json.loads(out)["ok"]) == (0, True)
    assert not any(chatter in err for chatter in ("INFO", "onetwo"))
    assert (os.listdir(place.scratch), sorted(os.listdir(place.folder))) == ([], ["model.tflite", "out.tflite"])
    assert qtool.load(place.folder / "out.tflite").graphs


def test_debug_shows_native_output_on_standard_error_only(place):
    code, out, err = place.run([*QUANTIZE, "--json", "--debug"], action="os.write(1, b'one'); os.write(2, b'two')")
    assert (code, json.loads(out)["ok"]) == (0, True)
    assert "onetwo" in err


@WITH_AND_WITHOUT_FORK
def test_ctrl_c(place, before):
    with place.held(STAY_IN_NATIVE_CODE, before) as (process, _):
        os.killpg(process.pid, signal.SIGINT)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, json.loads(out)["error"]["kind"]) == (130, "interrupted")
    assert "Traceback" not in err
    place.assert_untouched()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm(place, send):
    with place.held() as (process, _):
        send(process.pid, signal.SIGTERM)
        assert process.wait(30) == 128 + signal.SIGTERM
    place.assert_untouched()


@pytest.mark.parametrize(("action", "before"), [(WAIT, "pass"), (STAY_IN_NATIVE_CODE, "pass"), (WAIT, "del os.fork")])
def test_a_kill_takes_the_child_along(place, action, before):
    with place.held(action, before) as (process, _):
        process.kill()
    place.assert_untouched()


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "time limit", "the runner's own"])
def test_a_runner_and_its_children_end_with_qtool(place, monkeypatch, ending):
    note = place.root / "pids"
    script = f"(setsid sleep 60 & echo $! >> {note}); sleep 60 & echo $! $$ >> {note}"
    (place.root / "runner.sh").write_text(script + ("" if ending == "the runner's own" else "; wait"))
    monkeypatch.setenv("QTOOL_TIME_LIMIT", "2" if ending == "time limit" else "60")
    with place.start(["check", "model.tflite", "--runner", "sh ../runner.sh"]) as process:
        wait_until(lambda: note.exists() and len(note.read_text().split()) == 3)
        if ending.startswith("SIG"):
            process.send_signal(getattr(signal, ending))
        process.communicate()
    wait_until(lambda: not any(map(is_running, note.read_text().split())))


def test_a_child_killed_as_for_lack_of_memory(place):
    with place.held() as (process, child):
        os.kill(child, signal.SIGKILL)
        out, _ = process.communicate(timeout=30)
    assert process.returncode == 3
    assert "memory" in json.loads(out)["error"]["message"]
    place.assert_untouched()


@pytest.mark.parametrize(
    ("action", "before"),
    [
        ("import ctypes; ctypes.string_at(8)", "pass"),
        ("import ctypes; ctypes.string_at(8)", "del os.fork"),
        ("import ctypes; ctypes.CDLL(None).exit(1)", "pass"),
    ],
)
def test_a_native_crash_names_the_model(place, action, before):
    code, out, _ = place.run([*QUANTIZE, "--json"], action=action, before=before)
    assert code == 3
    assert json.loads(out)["error"]["message"].startswith("model.tflite: native code crashed")
    place.assert_untouched()


def test_a_model_that_aborts_litert(place):
    builder = Builder()
    x = builder.input((1, 4))
    model = builder.model(y := builder.op("ADD", [x, x]))
    qtool.save(model, place.root / "float.tflite")
    x.dtype, x.quantization = "int8", Quantization.per_tensor(1.0)
    y.dtype, y.quantization = "int8", Quantization.per_tensor(1e-12)  # the kernel asserts a multiplier below 1
    qtool.save(model, place.root / "damaged.tflite")
    np.save(place.root / "data.npy", builder.samples()[0])
    line = ["compare", "../float.tflite", "../damaged.tflite", "--data", "../data.npy", "--runtime", "litert-reference"]
    code, _, err = place.run(line)
    assert code == 3
    assert "../damaged.tflite: native code crashed" in err


@pytest.mark.parametrize(
    ("action", "code", "message"),
    [
        ("bytes(1 << 60)", 3, "not enough memory"),
        ("raise ImportError('libm.so: failed to map segment from shared object')", 3, "not enough memory"),
        (f"{LIMIT_MEMORY}; raise SystemError", 3, "not enough memory"),
        ("os.write(2, b'what(): std::bad_alloc'); os.abort()", 3, "not enough memory"),
        ("1 / 0", 4, "bug in qtool"),
        ("raise EOFError", 4, "bug in qtool"),
    ],
)
def test_errors_that_nothing_expects(place, action, code, message):
    outcome, out, _ = place.run([*QUANTIZE, "--json"], action=action)
    assert outcome == code
    assert message in json.loads(out)["error"]["message"]
    place.assert_untouched()


def test_an_unwritable_folder_is_reported_before_calibration(place):
    wrapper = available("setpriv", "--bounding-set=-dac_override") if os.geteuid() == 0 else ()
    place.folder.chmod(0o555)
    code, _, err = place.run(QUANTIZE, wrapper=wrapper)
    place.folder.chmod(0o755)
    assert code == 3
    assert err.startswith("Error: out.tflite: it cannot be written (Permission denied)")
    place.assert_untouched()


@pytest.mark.parametrize("full", ["output", "scratch"])
def test_a_full_disk(place, full):
    """A file system of one page, which only this command sees. The shell reports what is on it afterwards."""
    (disk := place.root / "disk").mkdir()
    mount = f"mount -t tmpfs -o size=4k none {disk}"
    own_mounts = available("unshare", "-rm", "sh", "-c", f'{mount} && "$@"', "sh")[:4]
    script = f'{mount}; echo earlier > {disk}/out.tflite; "$@"; code=$?; ls -A {disk}; cat {disk}/*; exit $code'
    if full == "output":
        code, out, err = place.run([*QUANTIZE, "-o", disk / "out.tflite"], wrapper=(*own_mounts, script, "sh"))
    else:
        code, out, err = place.run(QUANTIZE, wrapper=(*own_mounts, f"export TMPDIR={disk}; {script}", "sh"))
    assert out.endswith("out.tflite\nearlier\n")
    if full == "output":
        assert (code, out.count("\n")) == (3, 2)
        assert "out.tflite: it cannot be written (No space left on device)" in err
    else:
        assert code == 0  # another temporary folder serves


def test_a_file_size_limit(place, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python would cache cut-off bytecode, and fail on it later
    code, _, err = place.run(
        ["convert", "model.tflite", "-o", "out.tflite"], wrapper=("sh", "-c", 'ulimit -f 4; exec "$@"', "sh")
    )
    assert code == 3
    assert "out.tflite: it cannot be written (File too large)" in err
    place.assert_untouched()


def test_full_standard_output(place):
    with open("/dev/full", "w") as full:
        code, _, err = place.run(["inspect", "model.tflite", "--json"], stdout=full)
    assert code == 3
    assert "standard output: it cannot be written" in err


@pytest.mark.parametrize(
    ("arguments", "code"), [(["--help"], 0), (["inspect", "model.tflite"], 0), (["inspect", "gone", "--json"], 3)]
)
def test_a_closed_pipe_is_quiet_and_keeps_the_exit_code(place, arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    outcome, _, err = place.run(arguments, stdout=writer)
    os.close(writer)
    assert (outcome, err.count("\n")) == (code, int(code != 0))


def test_closed_streams(place):
    line = ["convert", "model.tflite", "-o", "out.circle"]
    assert place.run(line, wrapper=("sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"))[0] == 0
    assert qtool.load(place.folder / "out.circle").format == "circle"
