"""Build the Dockerfile and run the image, with Docker or with buildah."""

import json
import os
import subprocess
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[2]
PYTHON_VERSION = (REPOSITORY_ROOT / ".python-version").read_text().strip()


def run_command(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def format_flags(name, values, separator="="):
    return [f"{name}={key}{separator}{value}" for key, value in values.items()]


class DockerImage:
    def __init__(self, tag, target, **build_args):
        self.tag = tag
        run_command(
            "docker", "build", "-t", tag, "--target", target, *format_flags("--build-arg", build_args), REPOSITORY_ROOT
        )
        (details,) = json.loads(run_command("docker", "image", "inspect", tag))
        self.config = details["Config"]

    def create_run_command(self, program, env, mounts, memory=None):
        """Return a command line that runs `program` in a container, with at most `memory` bytes."""
        isolation_flags = ["--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges", "--network=host"]
        isolation_flags += [f"--memory={memory}"] if memory else []
        run_flags = [*format_flags("--env", env), *format_flags("--volume", mounts, ":"), f"--entrypoint={program[0]}"]
        return ["docker", "run", "--rm", *isolation_flags, *run_flags, self.tag, *program[1:]]

    def terminate(self, process):
        process.terminate()  # `docker run` forwards the signal

    def remove(self):
        run_command("docker", "image", "rm", "--force", self.tag)


class BuildahImage:
    """Built on the substitute base image and the wheels from deploy/prepare-offline-build.sh."""

    def __init__(self, tag, target, **build_args):
        self.tag = tag
        build_args["BASE_IMAGE"] = f"localhost/clearhead-stand-in:{PYTHON_VERSION}"
        offline_flags = ["--pull-never", f"--volume={os.environ['IMAGE_WORK']}/wheels:/wheels:ro"]
        options = ["--format=docker", "-t", tag, "--target", target, *format_flags("--build-arg", build_args)]
        run_command("buildah", "build", *offline_flags, *options, REPOSITORY_ROOT)
        self.config = json.loads(run_command("buildah", "inspect", "--type=image", tag))["Docker"]["config"]
        self.container = run_command("buildah", "from", "--pull-never", tag)
        # `buildah run` has no --read-only. These are the only other directories that the image's user can write to.
        root = run_command("buildah", "mount", self.container)
        self.read_only_flags = [
            f"--volume={root}{directory}:{directory}:ro" for directory in ("/tmp", "/var/tmp", "/run/lock")
        ]

    def create_run_command(self, program, env, mounts, memory=None):
        run_flags = [*format_flags("--env", env), *format_flags("--volume", mounts, ":")]
        run = ["buildah", "run", *self.read_only_flags, *run_flags, self.container, "--", *program]
        if not memory:
            return run
        # A chroot has no cgroup. Create the file that reports the limit, although nothing enforces it.
        write_limit_script = (
            f'mount -t tmpfs none /sys/fs/cgroup && echo {memory} >/sys/fs/cgroup/memory.max && exec "$@"'
        )
        return ["unshare", "--mount", "sh", "-c", write_limit_script, "-", *run]

    def terminate(self, process):
        """`buildah run` would turn the signal into SIGKILL, so send it to the program."""
        for child in psutil.Process(process.pid).children(recursive=True):
            if child.name() == "clearhead":
                child.terminate()

    def remove(self):
        run_command("buildah", "rm", self.container)
        run_command("buildah", "rmi", self.tag)


ENGINES = {"docker": DockerImage, "buildah": BuildahImage}
