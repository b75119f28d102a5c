"""Build an image and use it as `docker run` would. Run by `make test-image`."""

import os
import re
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
from engines import ENGINES, run_command
from server_process import SMOL, post_json

TARGET = os.environ["TARGET"]
Image = ENGINES[os.environ["ENGINE"]]
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def image():
    image = Image(f"clearhead-test:{TARGET}", TARGET)
    yield image
    image.remove()


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    return set_directory_mode(tmp_path_factory.mktemp("volume"), 0o777)


def set_directory_mode(directory, mode):
    directory.chmod(mode)
    return directory


def run_shell(image, script):
    return run_command(*image.create_run_command(["sh", "-c", script], {}, {}))


class Server:
    """The image's entry point, on a free loopback port."""

    def __init__(self, image, volume, *arguments, memory=None, **env):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.image, self.mounts = image, {volume: "/cache"}
        self.env = {"CLEARHEAD_HOST": "127.0.0.1", "CLEARHEAD_PORT": port, **env}
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120)
        command = image.create_run_command([*image.config["Entrypoint"], *arguments], self.env, self.mounts, memory)
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True
        )

    def wait_until_ready(self):
        start_time = time.monotonic()
        while time.monotonic() - start_time < 600:
            assert self.process.poll() is None, self.read_log()
            with suppress(httpx.TransportError):
                if self.client.get("/health").is_success:
                    print(f"\nready in {time.monotonic() - start_time:.1f} s")
                    return
            time.sleep(0.1)
        pytest.fail("the server never became ready")

    def passes_health_check(self):
        _, *program = self.image.config["Healthcheck"]["Test"]
        check = subprocess.run(self.image.create_run_command(program, self.env, self.mounts), capture_output=True)
        return check.returncode == 0

    def read_log(self):
        """Wait for the process to exit, and return its output."""
        return self.process.communicate(timeout=120)[0]


@contextmanager
def start_server(image, volume, *arguments, **env):
    server = Server(image, volume, *arguments, **env)
    try:
        yield server
    finally:
        if server.process.poll() is None:
            image.terminate(server.process)
        server.process.wait(60)


def assert_valid_responses(client):
    response = post_json(client, "/generate", prompt=PROMPT, max_tokens=4)
    assert response["text"].startswith(" Paris")
    response = post_json(client, "/attention", prompt=PROMPT, heads=["4.3"])
    (rows,) = response["weights"]
    assert [sum(row[: position + 1]) for position, row in enumerate(rows)] == pytest.approx([1] * 5, abs=1e-3)


def test_image_contents(image):
    print(f"\nunpacked size: {run_shell(image, 'du -smc /opt /usr /var /etc 2>/dev/null | tail -1').split()[0]} MiB")
    assert run_shell(image, "id -u") == "10001"
    assert image.config["Volumes"] == {"/cache": {}}
    assert "CLEARHEAD_HOST=0.0.0.0" in image.config["Env"]
    build_tools = run_shell(image, "for name in cc gcc g++ clang nvcc ld; do command -v $name; done; true").split()
    assert [Path(tool).name for tool in build_tools] == (["cc", "gcc", "ld"] if TARGET == "cuda" else [])
    assert run_shell(image, "ls -A /cache") == "", "kernels compiled at build time would target the build machine's CPU"
    assert ("nvidia" in run_shell(image, "pip freeze")) == (TARGET == "cuda")


@pytest.mark.skipif(TARGET != "cuda", reason="only the CUDA image has Triton")
def test_triton_compiles_into_the_volume(image, tmp_path):
    script = Path(__file__).with_name("compile_triton.py")
    mounts = {set_directory_mode(tmp_path, 0o777): "/cache", script: "/mnt/compile_triton.py:ro"}
    run_command(*image.create_run_command(["python", "/mnt/compile_triton.py"], {}, mounts))

    (launcher,) = tmp_path.glob("triton/*/cuda_utils.*.so")
    (cubin,) = tmp_path.glob("triton/*/add_one.cubin")
    assert ".target sm_90" in cubin.with_suffix(".ptx").read_text()
    for path in launcher, cubin:
        assert path.read_bytes().startswith(b"\x7fELF")
        assert path.stat().st_uid == 10001


def test_first_start_downloads_the_model_and_serves_requests(image, volume):
    with start_server(image, volume) as server:
        server.wait_until_ready()
        assert_valid_responses(server.client)
        assert server.client.get("/").is_success
        assert server.client.get("/docs").is_success
        assert server.passes_health_check()
        info = server.client.get("/info").json()
    assert info["kernels"] != "torch"
    assert (info["model"], info["device"]) == (SMOL, "cpu")
    assert ("no GPU" in server.read_log()) == (TARGET == "cuda")
    assert not server.passes_health_check()
    assert {"huggingface", "clearhead"} <= {path.name for path in volume.iterdir()}


def test_second_start_needs_only_the_volume(image, volume):
    with start_server(image, volume, HF_HUB_OFFLINE=1) as server:
        server.wait_until_ready()
        assert_valid_responses(server.client)


def test_sigterm_lets_a_stream_finish(image, volume):
    request = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True, "stream": True}
    with start_server(image, volume) as server:
        server.wait_until_ready()
        with server.client.stream("POST", "/generate", json=request) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            image.terminate(server.process)
            *_, last_line = lines
        assert '"finish_reason":"length"' in last_line
        assert "Traceback" not in server.read_log()
        assert server.process.returncode == 0


def assert_single_line_error(server, cause):
    buildah_line = re.compile(r"exit status 1$|^subprocess exited")
    errors = [line for line in server.read_log().splitlines() if not buildah_line.search(line)]
    assert server.process.returncode == 1
    assert len(errors) == 1, "\n".join(errors)
    assert errors[0].startswith("error: ")
    assert cause in errors[0]


@pytest.mark.parametrize("model", ["/models/absent", "nobody/absent"])
def test_missing_model_fails_at_startup(image, volume, model):
    with start_server(image, volume, model, HF_HUB_OFFLINE=1) as server:
        assert_single_line_error(server, model)


def test_unwritable_volume_fails_at_startup(image, tmp_path):
    with start_server(image, set_directory_mode(tmp_path, 0o555)) as server:
        assert_single_line_error(server, "writ")


def test_insufficient_memory_fails_at_startup(image, volume):
    with start_server(image, volume, memory=512 * 2**20) as server:
        assert_single_line_error(server, "too little memory")


@pytest.mark.skipif(TARGET == "cuda", reason="both images embed a model with the same instructions")
def test_embedded_model_needs_no_download(tmp_path):
    image = Image("clearhead-test:embedded", TARGET, MODEL=SMOL)
    try:
        assert "HF_HUB_OFFLINE=1" in image.config["Env"]
        with start_server(image, set_directory_mode(tmp_path, 0o777)) as server:
            server.wait_until_ready()
            assert_valid_responses(server.client)
        assert not (tmp_path / "huggingface").exists()
    finally:
        image.remove()
